"""What a caller may pass by mistake is an error of ours."""

import pytest

import opweld
from tests.frontends.onnx.writing import model

NEGATED = "(float[n] x) => (y) { y = Neg (x) }"


@pytest.mark.parametrize("name", ["a\0b", "a" * 5000], ids=["a null byte", "too long"])
def test_a_path_that_no_file_can_have(name):
    program = opweld.compile(model(NEGATED))
    for call, suffix in (opweld.compile, "onnx"), (opweld.load, "opweld"), (program.save, "opweld"):
        with pytest.raises(opweld.OpweldError):
            call(f"{name}.{suffix}")


def test_outputs_that_are_not_names():
    with pytest.raises(opweld.OpweldError, match="one or more names"):
        opweld.compile(model(NEGATED), outputs=[["y"]])
