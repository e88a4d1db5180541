from onnx import TensorProto, helper, save

from tests.helpers import normal

WEIGHTS = normal(64, 64)


def save_model(path, nodes, inputs, weights=()):
    infos = [helper.make_tensor_value_info(*info) for info in inputs]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, None])
    save(helper.make_model(helper.make_graph(nodes, "model", infos, [output], weights)), path)
