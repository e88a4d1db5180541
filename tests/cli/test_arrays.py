import random
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from opweld import OpweldError
from opweld.cli.arrays import gather_inputs, read_arrays, save_outputs
from opweld.ir.graph import TensorType
from opweld.tensor.dims import Symbol
from opweld.tensor.dtypes import as_dtype


def tensor(dtype, *shape):
    return TensorType(as_dtype(dtype), tuple(Symbol(n) if isinstance(n, str) else n for n in shape))


def test_a_named_size_holds_for_every_input_and_open_ones_have_defaults():
    types = {"a": tensor("s64", "n", "t"), "b": tensor("f32", "n", "t"), 7: tensor("u8", "m", "k")}
    inputs = gather_inputs(types, {}, {"a": (2, 5)}, 0)
    assert {key: a.shape for key, a in inputs.items()} == {"a": (2, 5), "b": (2, 5), 7: (1, 128)}
    assert np.array_equal(inputs["b"], gather_inputs(types, {}, {"a": (2, 5)}, 0)["b"])
    assert not np.array_equal(inputs["b"], gather_inputs(types, {}, {"a": (2, 5)}, 1)["b"])


def test_names_and_paths_may_hold_equals_signs():
    np.save("lr=1.npy", [3.0])
    assert gather_inputs({"a=b": tensor("f32", 1)}, read_arrays(["a=b=lr=1.npy"]), {}, 0)[
        "a=b"
    ] == [3]


def test_bf16_comes_back_from_the_bytes_that_numpy_saves():
    np.save("half.npy", np.array([1.5, -2], ml_dtypes.bfloat16))
    assert gather_inputs({"x": tensor("bf16", 2)}, read_arrays(["x=half.npy"]), {}, 0)[
        "x"
    ].tolist() == [1.5, -2]
    with pytest.raises(OpweldError, match="save it as float32"):
        gather_inputs({"x": tensor("f16", 2)}, read_arrays(["x=half.npy"]), {}, 0)


def test_a_pickle_is_never_loaded():
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(OpweldError, match="cannot read"):
        gather_inputs({"x": tensor("f32", 1)}, read_arrays(["x=objects.npy"]), {}, 0)


@pytest.mark.parametrize("path", ["small.npy", "small.npz"])
def test_a_damaged_file_raises_nothing_but_our_error(path):
    np.save("small.npy", np.ones(2))
    np.savez_compressed("small.npz", x=np.ones(2))
    whole, rng, read = Path(path).read_bytes(), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(whole[: rng.choice([None, None, rng.randrange(1, len(whole))])])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        Path(path).write_bytes(damaged)
        with suppress(OpweldError):
            read += len(gather_inputs({"x": tensor("f32", 2)}, read_arrays([f"x={path}"]), {}, 0))
    assert 0 < read < 300


def test_any_name_and_any_type_can_be_saved():
    outputs = {
        "file": np.array([1.5], ml_dtypes.bfloat16),
        "allow_pickle": np.array([-3], ml_dtypes.int4),
        "/a/b:0": np.array([0.5], ml_dtypes.float8_e5m2),
        7: np.arange(6, dtype=np.float16).reshape(2, 3).T,
    }
    save_outputs(Path("out.npz"), outputs)
    with np.load("out.npz") as saved:
        assert [str(a.dtype) for a in saved.values()] == ["float32", "int8", "float32", "float16"]
        assert all(saved[str(key)].tolist() == a.tolist() for key, a in outputs.items())
