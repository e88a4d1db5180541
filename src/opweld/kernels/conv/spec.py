"""A convolution as an implicit GEMM.

In a padded, channels-last input, every window is a strided view. The GEMM's rows are output pixels
and its sum runs over taps and channels, so no window is ever copied, as im2col would.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from opweld.formula.field import At
from opweld.kernels.gemm.spec import ContractionSpec
from opweld.ops.convolution import Convolution
from opweld.ops.window import Slide, channels_last, from_channels_first, permuted
from opweld.tensor.dims import Dim, Index, Shape, at_most, indices_of, stride_of


@dataclass(frozen=True, kw_only=True)
class ConvolutionSpec(ContractionSpec):
    """`outer` is (group, image, *pixels), `summed` is (*taps, input channel), and `column` is the
    output channel within its group."""

    prefers_contiguous_a: bool = True

    @property
    def group(self) -> Index:
        return self.outer[0]

    @property
    def is_depthwise(self) -> bool:
        return self.group.extent != 1 and self.summed[-1].extent == self.column.extent == 1

    @property
    def has_many_rows(self) -> bool:
        return not all(isinstance(pixel.extent, int) for pixel in self.outer[2:])

    def merges_inner_sums(self, depth: int) -> bool:
        """If the channels leave part of a dot product empty, as an image's three do, a row of taps
        is better summed as one run."""
        tap, channel = self.summed[-2:]
        moves = [stride_of(at, tap) for at in (*self.a_at, *self.b_at) if tap in indices_of(at)]
        adjacent = tap.extent != 1 and moves == [1, 1]  # not dilated, nor backwards in B
        is_ragged = isinstance(channel.extent, int) and channel.extent % depth != 0
        return self.group.extent == 1 and adjacent and is_ragged


def forward_spec(
    op: Convolution, slides: Sequence[Slide], src: Shape, weights: Shape
) -> tuple[ConvolutionSpec, At]:
    """The sum, and the coordinates of its result."""
    rank = len(src)
    order, back = channels_last(op.data_format, rank), from_channels_first(op.data_format, rank)
    outputs, inputs, *_ = permuted(weights, op.weights_order(rank))
    group, image = Index(op.groups), Index(src[0])
    pixel, taps = [Index(s.count) for s in slides], [Index(s.taps) for s in slides]
    channel, column = Index(inputs), Index(outputs // op.groups)
    moves = zip(slides, pixel, taps, strict=True)
    seen = [i * s.stride + tap * s.dilation - s.before for s, i, tap in moves]
    output = group * column.extent + column
    borders: dict[int, tuple[Dim, Dim]] = {
        axis: (-s.before, s.reach - s.before)
        for axis, s in zip(order[1:-1], slides, strict=True)
        if s.before != 0 or not (s.after == 0 or at_most(s.reach, s.size))
    }
    spec = ConvolutionSpec(
        outer=(group, image, *pixel),
        summed=(*taps, channel),
        column=column,
        a_at=permuted((image, group * inputs + channel, *seen), back),
        b_at=op.in_weights((output, channel, *taps)),
        a_order=order,
        borders=borders,
    )
    return spec, permuted((image, output, *pixel), back)
