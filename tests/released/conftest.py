import numpy as np
import onnx
import pytest

MODEL = """
    <ir_version: 10, opset_import: ["" : 18]>
    tiny (int64[batch, length] input_ids, int64[batch, length] attention_mask)
        => (float[batch, length] y) {
        kept = Mul (input_ids, attention_mask)
        y = Cast <to = 1> (kept)
    }
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """A current folder with the files that the manual's fragments and commands speak of."""
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    ones = np.ones((1, 64), np.int64)
    np.savez("inputs.npz", input_ids=ones, attention_mask=ones)
    np.save("mask.npy", ones)
