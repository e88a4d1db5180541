"""Changes of number type or layout."""

from opweld.formula.field import Field
from opweld.ir.op import Pointwise
from opweld.ir.ports import Ports
from opweld.tensor.dtypes import ALL


class Cast(Pointwise):
    """Convert to the output's type, as in `Cast()(x, dtype="f16")`.

    Floats round to nearest even. Into integers they truncate and saturate, NaN giving 0.
    Integers wrap.
    """

    ports = Ports("src: S -> dst: D", S=ALL, D=ALL)

    def formula(self, x: Field) -> Field:
        return x
