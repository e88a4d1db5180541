import numpy as np

from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.passes.expand import expand
from opweld.tensor.dtypes import FLOATS
from tests.helpers import normal, run
from tests.passes.rewriting import is_left_alone


class Doubled(Op, abstract=True):
    ports = Ports("src: S -> dst: D", S=FLOATS, D=FLOATS)

    def output_shape(self, src):
        return src.shape

    def expand(self, src):
        return src + src


class Quadrupled(Doubled, abstract=True):
    def expand(self, src):
        return Doubled()(Doubled()(src))


def test_expansions_nest_and_end_in_the_type_that_was_asked_for():
    x = normal(5)
    result = run(lambda x: Quadrupled()(x, dtype="f16"), x)
    np.testing.assert_array_equal(result, (4 * x).astype(np.float16), strict=True)


def test_other_ops_stay():
    assert is_left_alone(expand, lambda x: x + x, normal(5))
