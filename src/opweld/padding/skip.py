"""Compute only the tokens of a padded batch that matter.

    segment       kept = the keys that some query sees, and the tokens that some reader needs
    read sizes    count = how many are kept;  longest = the most in one sequence
    segment       pack:         [sequences, positions, ...] -> [1, count, ...]
                  row-wise ops, on the packed tokens
                  attention, for each sequence alone, with its mask gathered to match
                  unpack, with zeros for the others

A key that the mask hides weighs exactly 0, so the kept tokens get the values that they had. A kept
query that sees no key would weigh all keys alike, so its whole sequence is kept.
"""

from collections.abc import Mapping, Sequence
from functools import cache, reduce

from opweld import ops
from opweld.analysis.row_wise import SubAxis, on_rows
from opweld.control.blocks import Block, Statement
from opweld.control.segments import cut
from opweld.control.statements import ReadSizes
from opweld.errors import InvalidError
from opweld.ir.graph import IRGraph, Node, Value
from opweld.padding.attention import SelfAttention, masked_attentions
from opweld.padding.axes import TokenAxes
from opweld.padding.readers import (
    any_along,
    any_of_each_token,
)
from opweld.padding.region import Demand, NotSkipped, TokenRegion
from opweld.padding.tokens import COUNT, LONGEST, TokenTables
from opweld.passes.simplify_views import simplify_views

# A key is hidden from this level down. Unasked, that needs -inf or the least finite number. Older
# exports add -10,000, which outweighs any score of ordinary size.
HIDDEN_PROVABLY, HIDDEN_IF_ASKED = -1e30, -9e3
CLEAR_MARGIN = 10  # a key is seen if its level is that many times nearer to 0


def applied_note(is_asked: bool) -> str:
    """What `explain()` says. A weaker mask hides nothing, so then every token matters."""
    level = HIDDEN_IF_ASKED if is_asked else HIDDEN_PROVABLY
    hiding = f"a mask hides a key with {level:g} or less"
    return f"skip_padding: only the tokens that matter are computed; {hiding}"


def skip_padding(graph: IRGraph, is_asked: bool) -> Block:
    """Unless it `is_asked`, no output may change."""
    if graph.layouts:
        raise NotSkipped("its inputs or outputs have layouts of their own")
    if any(0 in value.shape for value in graph.inputs.values()):
        raise NotSkipped("an input is empty")
    try:
        if not (attentions := masked_attentions(graph)):
            raise NotSkipped("it has no self-attention with a mask that comes from an input")
        region = TokenRegion(graph, attentions, is_asked)
        return _Packing(region, HIDDEN_IF_ASKED if is_asked else HIDDEN_PROVABLY).block()
    except InvalidError as error:
        raise NotSkipped(f"an op does not take packed tokens: {error}") from None


class _Packing:
    """Builds the new graph."""

    def __init__(self, region: TokenRegion, hidden: float) -> None:
        self._region, self._hidden, self._packed = region, hidden, dict[Demand, Value]()
        self._ragged_matrices = cache(lambda *key: self._tables.ragged_matrices(*key))
        self._by_sequence = cache(lambda *key: self._tables.by_sequence(*key))
        self._real, kept = self._real_and_kept()
        self._tables = TokenTables(kept)

    def block(self) -> Block:
        graph, region, new = self._region.graph, self._region, dict[Value, Value]()
        for node in graph.nodes:
            if node.outputs[0] in region.late and region.padded_for.keys() & set(node.outputs):
                new.update(zip(node.outputs, self._padded_op(node, new), strict=True))
            for value in node.outputs:
                for axes in region.demands.get(value, ()):
                    if operands := region.operands((value, axes)):
                        self._packed[value, axes] = self._packed_op(node, axes, operands, new)
        outputs = {key: new.get(value, value) for key, value in graph.outputs.items()}
        for key, axes in region.outputs.items():
            outputs[key] = self._unpacked((graph.outputs[key], axes), self._real, new)
        whole = simplify_views(IRGraph(graph.inputs, outputs | {TokenTables: self._tables.sizes}))
        read = Statement(
            op=ReadSizes(symbols={0: COUNT, 1: LONGEST}),
            operands=(whole.outputs.pop(TokenTables),),
            assumptions=graph.assumptions,
        )
        return cut(Block(inputs=graph.inputs, statements=(read,), outputs=whole.outputs))

    def _real_and_kept(self) -> tuple[Value, Value]:
        """The tokens that the masks keep, and those that have to be computed."""
        region, masks = self._region, dict[tuple[Value, int, SubAxis | None], None]()
        for attention, axes in region.packed_attentions():
            scores, batches = attention.softmax.inputs[0], attention.batch_parts(axes) or {}
            masks[attention.level, scores.rank, batches[scores]] = None
        seen, blind = [], []
        for level, rank, batch in masks:
            level = level.reshape(*[1] * (rank - level.rank), *level.shape)
            query, key = (TokenAxes(batch, SubAxis(rank - n, region.length)) for n in (2, 1))
            seen.append(any_of_each_token(ops.Not()(ops.LessEqual()(level, self._hidden)), key))
            sees = any_along(ops.Less()(self._hidden / CLEAR_MARGIN, level), [rank - 1])
            blind.append(any_of_each_token(ops.Not()(sees), query))
        real = ops.Expand(shape=(region.batch, region.length))(reduce(ops.Or(), seen))
        live = (
            r.needed for node, r in region.reads.items() if node.outputs[0] in region.padded_for
        )
        wanted = reduce(ops.Or(), live, real)
        return real, ops.Or()(wanted, any_along(ops.And()(wanted, reduce(ops.Or(), blind)), [1]))

    def _operand(self, demand: Demand, new: Mapping[Value, Value]) -> Value:
        if demand not in self._packed:
            value, axes = demand
            self._packed[demand] = self._tables.packed(new.get(value, value), axes)
        return self._packed[demand]

    def _unpacked(self, demand: Demand, wanted: Value, new: Mapping[Value, Value]) -> Value:
        return self._tables.padded(self._operand(demand, new), demand[1], demand[0].shape, wanted)

    def _padded_op(self, node: Node, new: Mapping[Value, Value]) -> Sequence[Value]:
        inputs = [new.get(value, value) for value in node.inputs]
        if axes := self._region.ranges.get(node):
            return [node.op(self._operand((node.inputs[0], axes), new), name=node.name)]
        if read := self._region.reads.get(node):
            demand = node.inputs[read.port], read.axes
            inputs[read.port] = self._unpacked(demand, self._tables.kept, new)
        return node.on(inputs).outputs

    def _packed_op(
        self,
        node: Node,
        axes: TokenAxes,
        operands: Sequence[Demand | None],
        new: Mapping[Value, Value],
    ) -> Value:
        if attention := self._region.attentions.get(node):
            tables, wanted = self._tables, filter(None, operands)
            q, k, v = (
                tables.ragged(self._operand((x, own), new), own, x.shape) for x, own in wanted
            )
            return tables.packed_from_ragged(self._attend(attention, axes, q, k, v), axes)
        pairs = zip(node.inputs, operands, strict=True)
        inputs = [self._operand(demand, new) if demand else new.get(x, x) for x, demand in pairs]
        return on_rows(node, inputs, axes.packed_shape(node.outputs[0].shape, COUNT))

    def _attend(
        self, attention: SelfAttention, axes: TokenAxes, q: Value, k: Value, v: Value
    ) -> Value:
        (first, *middle, last), batches = attention.chain, attention.batch_parts(axes) or {}
        made = {first.outputs[0]: on_rows(first, [q, k])}
        for node in middle:
            (result,) = node.outputs
            where = result.shape, batches[result]
            inputs = [made.get(x) or self._ragged_matrices(x, *where) for x in node.inputs]
            if node is attention.softmax:
                lengths = self._by_sequence(self._tables.lengths, *where)
                ragged = ops.RaggedSoftMax(mode=vars(node.op)["mode"])
                made[result] = ragged(*inputs, lengths, dtype=result.dtype, name=node.name)
            else:
                made[result] = on_rows(node, inputs, (*result.shape[:-2], LONGEST, LONGEST))
        return on_rows(last, [made[last.inputs[0]], v])
