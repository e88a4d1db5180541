"""A convolution with its bias and post-ops, as one contraction.

In a padded, channels-last input, every window is a strided view: rows are output pixels, and the
sum runs over taps and channels. No window is ever copied.
"""

from collections.abc import Sequence

from opweld.formula.field import At, Field, stored
from opweld.kernels.contract import TOTAL, Product, contract
from opweld.kernels.epilogue import follow, held, stores_of
from opweld.kernels.general import plan_formulas
from opweld.kernels.nest import plan_fields
from opweld.kernels.planning import Declined
from opweld.kernels.region import Region, Steps
from opweld.ops.convolution import Convolution
from opweld.ops.window import Slide, from_channels_first, permuted, to_channels_first
from opweld.tensor.dims import Index, at_most, estimate
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Place


def plan_convolution(region: Region, steps: Steps) -> bool:
    if not region.of_kind(Convolution):
        return False
    node, *after = region.nodes
    if not isinstance(op := node.op, Convolution) or len(region.of_kind(Convolution)) > 1:
        raise Declined("it does not start with its only convolution")
    src, weights, *bias = node.inputs
    rank, dst, slides = src.rank, node.outputs[0], op.geometry(src.shape, weights.shape)
    first, back = to_channels_first(op.data_format, rank), from_channels_first(op.data_format, rank)
    order = (first[0], *first[2:], first[1])  # channels last, in the op's own axes
    filters = steps.strided(weights).transposed(op.weights_order(rank))
    outputs, inputs, *taps = filters.shape
    group_width = outputs // op.groups

    if op.groups > 1 and group_width == inputs == 1:  # depthwise: vectors run across the groups
        tap_major = Layout.dense(filters.shape, filters.dtype, (*range(2, rank), 1, 0))
        inverse = tuple(op.weights_order(rank).index(axis) for axis in range(rank))
        fields = {
            src: stored(steps.contiguous_along(steps.place(src), order)),
            weights: stored(steps.arranged(filters, tap_major).transposed(inverse)),
        }
        plan_formulas(region, fields, order, steps)
        return True

    image = _padded(steps.strided(src).transposed(first), slides, steps)
    group, pixel = Index(op.groups), tuple(map(Index, (image.shape[0], *(s.count for s in slides))))
    outer, column = (group, *pixel), Index(group_width)
    shape = (*(index.extent for index in outer), *taps, inputs)
    batch_step, channel_step, *space_steps = image.layout.strides
    moves = list(zip(space_steps, slides, strict=True))
    window = [step * s.stride for step, s in moves] + [step * s.dilation for step, s in moves]
    a = image.layout.restrided(shape, (channel_step * inputs, batch_step, *window, channel_step))
    output_step, input_step, *tap_steps = filters.layout.strides
    b = filters.layout.restrided(
        (*shape, group_width),
        (output_step * group_width, *[0] * len(pixel), *tap_steps, input_step, output_step),
    )

    at = permuted((pixel[0], group * group_width + column, *pixel[1:]), back)
    result = held(TOTAL, dst.shape, at)
    result = result + steps.field(bias[0]).along(first[1], rank) if bias else result
    stores = stores_of(region.outputs, follow(dst, result, after, order, steps), at, order, steps)
    contract(Product(outer, column, image.viewed(a), filters.viewed(b)), stores, steps)
    return True


def _padded(image: Place, slides: Sequence[Slide], steps: Steps) -> Place:
    """A (batch, channels, *space) tensor that holds every window, channels last in memory."""
    order = (0, *range(2, image.layout.rank), 1)
    if all(s.before == 0 and (s.after == 0 or at_most(s.reach, s.size)) for s in slides):
        return steps.contiguous_along(image, order)
    shape, source = (*image.shape[:2], *(slide.reach for slide in slides)), image
    if estimate(image.shape[1]) >= steps.target.lanes:  # fewer channels are gathered as fast
        source = steps.contiguous_along(image, order)

    def inside(at: At) -> At:
        return (*at[:2], *(i - slide.before for i, slide in zip(at[2:], slides, strict=True)))

    padded, field = Place.temporary(Layout.dense(shape, image.dtype, order)), stored(source)
    results = [(padded, Field(shape, lambda at: field.get(inside(at))))]
    steps.kernels.append(plan_fields(results, steps.target))
    return padded
