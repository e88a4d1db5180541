"""The ops of `ai.onnx.ml` one by one, against ONNX Runtime."""

import itertools
import pickle

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array
from typer.testing import CliRunner

import opweld
from opweld.cli.main import app
from opweld.frontends.instance import instance
from opweld.ir.text import Maps, string
from tests.frontends.onnx.writing import model, one_node, peer
from tests.helpers import assert_close

X = np.float32([[0.25, -3], [0.5, 1], [1, 2], [0, 0]])
HOLES = np.float32([*X, [np.nan, np.nan]])
WORDS = np.array([["a", "b"], ["é", "z"]], object)
TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_values": [0.5, 0.0, 0.0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}


def assert_same(got, expected):
    """Values, and Python types too."""
    assert type(got) is type(expected)
    if isinstance(got, list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(got, dict):
        types = [{(key, type(key), type(n)) for key, n in d.items()} for d in (got, expected)]
        assert types[0] == types[1]
        assert_close(*(np.float32([d[key] for key in got]) for d in (got, expected)), 1e-5)
    elif got.dtype.kind == "f":
        assert_close(got, expected, 1e-5)
    else:
        assert (got.dtype, got.tolist()) == (expected.dtype, expected.tolist())


def ml_node(op, *inputs, version=3, **attributes):
    outputs = ("label", "scores") if op.endswith("Classifier") else ("y",)
    given = {name: value for name, value in attributes.items() if value != []}
    named = {f"x{i}": x for i, x in enumerate(inputs)}
    made, feed = one_node(f"ai.onnx.ml.{op}", named, outputs, **given)
    del made.opset_import[:]
    made.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", version))
    return made, feed


def check(op, *inputs, compiled=True, **attributes):
    """Unless `compiled`, the imported graph runs on the NumPy reference, which is quicker."""
    made, feed = ml_node(op, *inputs, **attributes)
    got = opweld.compile(made).run(feed) if compiled else instance(made, feed).outputs()
    assert_same(list(got.values()), peer(made).run(None, feed))


def weighted(stem, ids, weights):
    count = len(ids)
    return STUMP | {
        f"{stem}_treeids": [0] * count,
        f"{stem}_nodeids": [1, 2, 1, 2][:count],
        f"{stem}_ids": ids,
        f"{stem}_weights": weights[:count],
    }


REGRESSOR = weighted("target", [0, 0], [0.2, 0.7]) | {"n_targets": 1}
CATEGORIES = {"cats_strings": ["a", "é", "a"], "cats_int64s": [1, 2, 1]}
FLOAT_KEYS = {"keys_floats": [np.nan, 1.0, 1.0, 0.25], "values_int64s": [4, 5, 6, 7]}
PLANE = {"coefficients": [1.0, 2.0], "rho": [0.5], "kernel_params": [0.0] * 3}
CASES = [
    ("Scaler", [X.astype(np.float64)], {"scale": [2.0, 3.0], "offset": [1.0, 0.5]}),
    *(("Normalizer", [-X], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("Binarizer", [X], {"threshold": 0.5}),
    ("Imputer", [HOLES], {"imputed_value_floats": [7.0, 8.0], "replaced_value_float": np.nan}),
    ("Imputer", [np.int64(X)], {"imputed_value_int64s": [7], "replaced_value_int64": 1}),
    ("ArrayFeatureExtractor", [X[0], np.int64([[1], [0], [1]])], {}),
    ("ArrayFeatureExtractor", [WORDS, np.int64([1])], {}),
    ("FeatureVectorizer", [X, X], {"inputdimensions": [1, 3]}),
    ("OneHotEncoder", [X], {"cats_int64s": [1, -3, 1]}),
    ("OneHotEncoder", [WORDS], {"cats_strings": ["é", "a"]}),
    ("CategoryMapper", [WORDS], CATEGORIES),
    ("CategoryMapper", [np.int64(X)], CATEGORIES),
    ("LabelEncoder", [WORDS], {"version": 1, "classes_strings": ["b", "a"]}),
    ("LabelEncoder", [WORDS], {"keys_strings": ["b"], "values_strings": ["c"]}),
    *(("LabelEncoder", [HOLES], FLOAT_KEYS | {"version": version}) for version in (2, 4)),
    ("ZipMap", [X], {"classlabels_int64s": [5, 3]}),
    ("ZipMap", [X[0]], {"classlabels_strings": ["b", "a"]}),
    ("TreeEnsembleRegressor", [X], REGRESSOR | {"post_transform": "PROBIT"}),
    ("TreeEnsembleRegressor", [X.astype(np.float64)], REGRESSOR | {"base_values": [2.0]}),
    ("SVMRegressor", [X], PLANE | {"one_class": 1}),
]


@pytest.mark.parametrize(("op", "inputs", "attributes"), CASES)
def test_ops(op, inputs, attributes):
    check(op, *inputs, **attributes)


@pytest.mark.parametrize("mode", ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])
def test_tree_modes_and_missing_values(mode):
    for passes, threshold in itertools.product((0, 1), (0.5, np.nan)):
        tree = {
            "nodes_modes": [f"BRANCH_{mode}", "LEAF", "LEAF"],
            "nodes_values": [threshold, 0.0, 0.0],
            "nodes_missing_value_tracks_true": [passes, 0, 0],
        }
        check("TreeEnsembleRegressor", HOLES, compiled=threshold == 0.5, **REGRESSOR | tree)


@pytest.mark.parametrize("ids", [[0, 0], [1, 1], [0, 1], [0, 0, 1, 1], [0, 2], [0, 1, 2, 2]])
def test_the_rules_of_tree_classifiers(ids):
    labels = [5, 7, 9][: max(2, max(ids) + 1)]
    bases = [[], [0.01, 0.03, 0.02][: len(labels)]]
    if len(labels) == 2 and ids != [0, 1]:  # there ONNX Runtime leaves a score unwritten
        bases.append([0.05])
    for weight, base, transform in itertools.product((0.2, -0.2), bases, TRANSFORMS[:3]):
        given = weighted("class", ids, [weight, 0.7, 0.6, 0.1])
        given |= {"classlabels_int64s": labels, "base_values": base, "post_transform": transform}
        check("TreeEnsembleClassifier", X, compiled=False, **given)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_models_and_support_vectors(transform):
    common = {"compiled": False, "post_transform": transform}
    two = common | {"classlabels_strings": ["no", "yes"]}
    rows = {"coefficients": [0.9, -0.1, 0.3, 0.2], "intercepts": [0.0, 0.1]}
    check("LinearRegressor", X, targets=2, **rows, **common)
    check("LinearClassifier", X, **rows, **two)
    check("LinearClassifier", X, coefficients=[0.9, -0.1], intercepts=[-0.2], **two)
    machine = two | {"rho": [-0.2], "kernel_params": [0.5, 0.1, 3.0]}
    check("SVMClassifier", X, coefficients=rows["coefficients"], **machine)
    machine |= {"support_vectors": rows["coefficients"], "vectors_per_class": [1, 1]}
    for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID"):
        check("SVMClassifier", X, coefficients=[0.9, -0.4], kernel_type=kernel, **machine)


@pytest.mark.parametrize(("aggregate", "transform"), [(0, 0), (1, 1), (2, 2), (3, 3)])
def test_tree_ensemble_with_sets(aggregate, transform):
    dtype = np.float64 if aggregate % 2 else np.float32
    check(
        "TreeEnsemble",
        HOLES.astype(dtype),
        version=5,
        n_targets=3,
        aggregate_function=aggregate,
        post_transform=transform,
        tree_roots=[0, 2],
        nodes_modes=from_array(np.uint8([6, 0, 6])),
        nodes_featureids=[0, 1, 1],
        nodes_splits=from_array(dtype([0, 1, 0])),
        nodes_truenodeids=[0, 1, 3],
        nodes_trueleafs=[1, 1, 1],
        nodes_falsenodeids=[1, 2, 4],
        nodes_falseleafs=[0, 1, 1],
        nodes_missing_value_tracks_true=[0, 1, 0],
        membership_values=from_array(dtype([0.25, 1, 9, np.nan, 2, np.nan])),
        leaf_targetids=[0, 1, 0, 0, 1],
        leaf_weights=from_array(dtype([1, -2, 3, 4, 0.5])),
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "leads back to itself"),
        ({"nodes_truenodeids": [3, 0, 0]}, "tree 0 has no node 3"),
        ({"nodes_featureids": [2, 0, 0]}, "reads feature 2"),
        ({"nodes_featureids": [-1, 0, 0]}, "feature -1 is out of range"),
        ({"nodes_nodeids": [0, 1, 1]}, "two nodes of a tree have one id"),
        ({"nodes_values": [0.5]}, "nodes_values has 1 entries; it needs 3"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "a mode is LEAF or one of"),
        ({"target_ids": [0, 1]}, "target 1 is out of range"),
    ],
)
def test_a_malformed_tree_is_refused(change, message):
    with pytest.raises(opweld.OpweldError, match=message):
        opweld.compile(ml_node("TreeEnsembleRegressor", X, **REGRESSOR | change)[0])


def test_a_free_width_is_checked_in_each_run():
    made, _ = ml_node("TreeEnsembleRegressor", X, **REGRESSOR | {"nodes_featureids": [1, 0, 0]})
    made.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "width"
    with pytest.raises(opweld.OpweldError, match="reads feature 1"):
        opweld.compile(made).run({"x0": X[:, :1]})


def test_bad_text_is_refused():
    program = opweld.compile(ml_node("OneHotEncoder", WORDS, cats_strings=["a"], zeros=0)[0])
    with pytest.raises(opweld.OpweldError, match="a category is unknown"):
        program.run({"x0": WORDS})
    with pytest.raises(opweld.OpweldError, match="is float32, not text"):
        program.run({"x0": X[:2]})
    with pytest.raises(opweld.OpweldError, match="give it with each run"):
        opweld.compile(ml_node("CategoryMapper", WORDS, **CATEGORIES)[0], constants={"x0": WORDS})
    with pytest.raises(opweld.OpweldError, match="text can only be moved and looked up"):
        opweld.compile(model("(string[2] x) => (float[2] y) { y = Cast <to = 1> (x) }"))


def test_text_is_moved():
    made = model("""(string[n, 2] x) => (string[2, m] y, string[n, 2] same) {
        more = Constant <value = string[1, 2] {"p", "q"}> ()
        both = Concat <axis = 0> (x, more)
        y = Transpose (both)
        same = Identity (x)
    }""")
    got = opweld.compile(made).run({"x": WORDS.tolist()})
    assert_same(list(got.values()), peer(made).run(None, {"x": WORDS}))


def test_an_old_default_opset_loads():
    made, feed = ml_node("Binarizer", X)
    made.opset_import.append(onnx.helper.make_opsetid("", 1))
    assert opweld.compile(made).run(feed)["y"].sum() == 5


def test_the_command_saves_text_and_maps(tmp_path):
    rows = {"coefficients": [0.9, -0.1], "intercepts": [0.0], "classlabels_strings": ["a", "b"]}
    made, _ = ml_node("LinearClassifier", X, **rows)
    zipped = ml_node("ZipMap", X, classlabels_strings=["a", "b"])[0].graph.node[0]
    zipped.input[0], made.graph.output[1].name = "scores", "y"
    made.graph.node.append(zipped)
    onnx.save(made, path := tmp_path / "model.onnx")
    saved = tmp_path / "out.npz"
    result = CliRunner().invoke(app, ["run", str(path), "--check", "--output", str(saved)])
    assert result.exit_code == 0, result.output
    with np.load(saved) as arrays:
        assert (arrays["label"].dtype.kind, arrays["y"].shape) == ("U", (4, 2))


def test_the_types_pickle():
    assert pickle.loads(pickle.dumps(Maps(string, (), keys=string))).keys is string
