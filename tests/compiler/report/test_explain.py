import gc
import weakref

import opweld
from opweld import fusion, ops
from tests.compiler.report.pages import parsed, rows
from tests.frontends.onnx.writing import model
from tests.helpers import build, compile_for, normal

WEIGHTS = normal(16, 16)


def test_entries_know_what_they_read():
    weights = normal(13, 13)  # not whole vectors, so they are packed on any CPU

    def residual(x, y):
        hidden = ops.SoftMax()(x @ weights)
        return hidden @ weights + y, hidden, x

    explanation = compile_for(build(residual, normal(4, 13), normal(4, 13))[0]).explanation
    assert [(entry.title, entry.reads, entry.constants) for entry in explanation.entries] == [
        ("MatMul", ("x0",), ("f32[13, 13]",)),
        ("SoftMax", (0,), ()),
        ("MatMul + Add", (1, "x1"), ("f32[13, 13]",)),
        ("copy to the outputs", ("x0",), ()),
    ]
    reads = {name: port.reads for name, port in explanation.outputs.items()}
    assert reads == {"y0": (2,), "y1": (1,), "y2": (3,)}
    shown = dict(rows(parsed(explanation._repr_html_())))
    assert shown["SoftMax"]["read by"] == ["output y1", "2 MatMul + Add"]
    assert shown["SoftMax"]["into"] == ["f32[4, 13] ab"] and shown["MatMul"]["once"]


def test_a_refused_partition_says_why_and_has_no_edges():
    @fusion.define()
    def two_layers():
        return fusion.having(ops.MatMul) >> fusion.having(ops.ReLU) >> fusion.having(ops.MatMul)

    graph, _ = build(lambda x: ops.ReLU()(x @ WEIGHTS) @ WEIGHTS, normal(4, 16))
    explanation = opweld.compile(graph, fusions=fusion.select(two_layers)).explanation
    assert [entry.reads for entry in explanation.entries] == [(), ("x0",), (1,)]
    refused = dict(rows(parsed(explanation._repr_html_())))["MatMul + ReLU + MatMul"]
    assert refused["split up"] == [explanation.entries[0].refusal] and "read by" not in refused


def test_a_partition_is_named_after_its_central_op():
    def product(x, y):
        decoded = ops.Dequantize(scales=[0.5])(x)
        result = decoded @ y
        decoded.producer.name, result.producer.name = "decode", "dense"
        return result

    graph, _ = build(product, normal(4, 16).astype("int8"), WEIGHTS)
    (entry,) = compile_for(graph).explanation.entries
    assert (entry.names, entry.name) == (("decode", "dense"), "dense")


def test_an_explanation_keeps_no_weights_alive():
    weights = normal(16, 16, seed=1)
    graph, _ = build(lambda x: x @ weights + weights[0], normal(4, 16))  # noqa: F821
    explanation, alive = compile_for(graph).explanation, weakref.ref(weights)
    del graph, weights
    gc.collect()
    assert alive() is None and "MatMul" in explanation._repr_html_()


def test_sizes_are_short_formulas_or_the_numbers_of_a_run():
    pool = ops.MaxPool(kernel=[1], strides=[2], pads_begin=[0], pads_end=[0], data_format="NCX")
    graph, feed = build(lambda x: pool(pool(x)), normal(2, 3, 21), shapes=[("n", 3, "unk__7")])
    program = compile_for(graph)
    assert program.explanation.outputs["y0"].layout == "f32[n, 3, ceil(x0[2]/4)] abc"
    known = program.explanation_for(feed)
    assert known.outputs["y0"].layout == "f32[2, 3, 6] abc"
    assert "x0[2]" in program.explain() and "x0[2]" not in str(known)
    assert "unk__" not in program.explain() + program.explanation._repr_html_()


def test_a_long_size_has_one_name_in_all_segments():
    a, b, c = (letter * 20 for letter in "abc")
    source = model(f"""(float[{a}] x, float[{b}] z, float[{c}] w) => (y, v) {{
        all = Concat <axis = 0> (x, z, w)
        y = NonZero (all)
        v = Cast <to = 1> (y)
    }}""")
    program = opweld.compile(source)
    assert program.explanation.sizes["d1"] == f"{a} + {b} + {c}"
    assert program.explain().count(f"size d1 = {a} + {b} + {c}") == 1
    assert "f32[d1]" in program.explain() and "size d1" in program._repr_html_()
    known = program.explanation_for({"x": [1, 0], "z": [2], "w": [0, 3]})
    assert not known.sizes and known.outputs["v"].layout == "f32[1, 3]"


def test_a_reorder_shows_strides_only_for_one_box_of_known_size():
    def kernels(shape):
        graph, _ = build(lambda x: x.transpose(1, 0), normal(32, 48), shapes=[shape])
        return [
            kernel for entry in compile_for(graph).explanation.entries for kernel in entry.kernels
        ]

    (known,), (free,) = kernels((32, 48)), kernels(("n", 48))
    assert "[48:1:32:0]" in known
    assert free.startswith("reorder f32 to f32 48*n elements in 2 boxes, tile: ")
