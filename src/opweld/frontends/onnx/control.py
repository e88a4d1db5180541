"""Control flow that is decided while compiling: one branch is kept, and a scan is unrolled."""

from opweld import ops
from opweld.errors import require
from opweld.frontends.lowering.tensors import flip, pick, unsqueeze
from opweld.frontends.onnx.site import Site, Tensor, as_value, converts
from opweld.ir.graph import Value
from opweld.tensor.shapes import may_equal

LONGEST_SCAN = 256  # each step adds its own kernels, so compiling a longer one would take minutes


@converts("If")
def branch(site: Site) -> list[Tensor]:
    (condition,) = site.known(0).flat
    return site.inline(site.attribute("then_branch" if condition else "else_branch"), [])


@converts("Scan")
def scan(site: Site) -> list[Tensor]:
    if site.opset < 9:
        site.refuse("its form before opset 9 is not supported")
    count = site.attribute("num_scan_inputs")
    states: list[Tensor] = [*site.values[:-count]]
    sources = [
        flip(x, axis) if backward else x
        for x, (axis, backward) in zip(
            site.values[-count:], _ways(site, "input", count), strict=True
        )
    ]
    axes = [axis for axis, _ in _ways(site, "input", count)]
    length, *others = (x.shape[axis] for x, axis in zip(sources, axes, strict=True))
    require(all(may_equal(length, n) for n in others), "the scanned inputs differ in length")
    if not 0 < (steps := site.fixed(length)) <= LONGEST_SCAN:
        site.refuse(f"it has {steps} steps; only from 1 to {LONGEST_SCAN} are supported")
    made: list[list[Value]] = []
    for step in range(steps):
        slices = [pick(x, axis, step) for x, axis in zip(sources, axes, strict=True)]
        results = site.inline(site.attribute("body"), [*states, *slices])
        states = results[: len(states)]
        made.append([as_value(result) for result in results[len(states) :]])
    columns = zip(zip(*made, strict=True), _ways(site, "output", len(made[0])), strict=True)
    return states + [
        ops.Concat(axis=axis)(*(unsqueeze(x, axis) for x in column[:: -1 if backward else 1]))
        for column, (axis, backward) in columns
    ]


def _ways(site: Site, side: str, count: int) -> list[tuple[int, int]]:
    """The axis of each scanned tensor, and whether it runs backward."""
    lists = (site.attribute(f"scan_{side}_{name}", [0] * count) for name in ("axes", "directions"))
    return list(zip(*lists, strict=True))
