"""Translate ATen graphs into opweld's."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from opweld.errors import OpweldError, UnsupportedError
from opweld.frontends.torch import (  # noqa: F401 - these fill LOWERINGS
    arithmetic,
    attention,
    indexing,
    layers,
    normalization,
    shapes,
)
from opweld.frontends.torch.context import LOWERINGS, LoweringContext, cast, decline_unless
from opweld.frontends.torch.schemas import schema_change
from opweld.frontends.torch.tensors import array_of, dim_of, layout_of, sympy_symbols, type_of
from opweld.ir.graph import IRGraph, Key, Value
from opweld.support.log import log
from opweld.tensor.shapes import assuming, may_match, show


class LoweringFailed(Exception):
    """A node that passed its trial could not be lowered among its neighbours."""

    def __init__(self, node: fx.Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node


def example(node: fx.Node) -> Any:
    """The fake tensor or symbolic number that torch traced the node with."""
    return node.meta.get("val")


def name_of(node: fx.Node) -> str:
    target = node.target
    if isinstance(target, torch._ops.OperatorBase):
        return str(target.name())
    return str(getattr(target, "__name__", target))


def is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) or name_of(node) == "aten::_unsafe_view"


def refusal(node: fx.Node) -> str | None:
    """Why opweld cannot run this node, or None if it can. Trying is the only test."""

    def stand_in(source: fx.Node) -> Value:
        tensor = type_of(example(source))
        layout_of(example(source), tensor)
        return Value(tensor)

    if isinstance(node.target, torch._ops.OpOverload) and (change := schema_change(node.target)):
        return change
    try:
        decline_unless(name_of(node) in LOWERINGS, "opweld has no such op")
        _lower(node, stand_in)
        for tensor in LoweringContext(node).examples:
            if tensor is not None and not is_view(node):
                _check_writable(tensor, node.graph)
    except Exception as error:
        return reason_for(error)
    return None


def reason_for(error: Exception) -> str:
    """Even a bug in opweld must not stop a model that torch can run."""
    if isinstance(error, OpweldError):
        return str(error)
    log.debug("an internal error leaves work to torch", exc_info=error)
    return f"opweld failed with {type(error).__name__}: {error}; this is a bug, please report it"


def _check_writable(tensor: torch.Tensor, graph: fx.Graph) -> None:
    """Results start their own storage, which only `as_strided` can tell."""
    layout = layout_of(tensor, type_of(tensor))
    overlaps = any(f.stride == 0 and f.extent != 0 for axis in layout.factors for f in axis)
    shifted = dim_of(tensor.storage_offset()) != 0
    shifted = shifted and any("as_strided" in name_of(node) for node in graph.nodes)
    decline_unless(not overlaps and not shifted, "its result is a part of a larger tensor")


def translate(graph: fx.Graph, root: fx.GraphModule) -> IRGraph:
    """Inputs are keyed by their position, and outputs by theirs less the number of outputs."""
    values: dict[fx.Node, Any] = {}
    inputs: dict[Key, Value] = {}
    placeholders, results = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
    assert isinstance(results, list | tuple)

    def value_of(node: fx.Node) -> Any:
        if node not in values and node.op == "get_attr":
            values[node] = Value.of(array_of(operator.attrgetter(str(node.target))(root)))
        elif node not in values:
            values[node] = Value(type_of(example(node)), node.name)
            inputs[placeholders.index(node)] = values[node]
        return values[node]

    with assuming("a size") as assumptions:
        for node in graph.nodes:
            if node.target is operator.getitem:
                values[node] = values[node.args[0]][node.args[1]]
            elif node.op == "call_function" and not is_number(node):
                try:
                    values[node] = _lower(node, value_of)
                except Exception as error:
                    raise LoweringFailed(node, reason_for(error)) from error
    ports: dict[Key, Any] = dict(enumerate(results, -len(results)))
    outputs = {key: values[node] for key, node in ports.items()}
    ports |= dict(enumerate(placeholders))
    layouts = {key: layout_of(example(ports[key]), v.type) for key, v in (inputs | outputs).items()}
    return IRGraph(inputs, outputs, layouts, assumptions)


def is_number(node: fx.Node) -> bool:
    return isinstance(example(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def _lower(node: fx.Node, value_of: Callable[[fx.Node], Value]) -> Any:
    def argument(given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [argument(item) for item in given]
        if isinstance(given, fx.Node):
            return argument(example(given)) if is_number(given) else value_of(given)
        if isinstance(given, torch.SymFloat | torch.SymBool | complex):
            raise UnsupportedError(f"its argument {given} is neither a size nor a real constant")
        return dim_of(given) if isinstance(given, torch.SymInt) else given

    target: Any = node.target
    rest = target._schema.arguments[len(node.args) :]
    given = [*node.args, *(node.kwargs.get(formal.name, formal.default_value) for formal in rest)]
    context = LoweringContext(node)
    results = LOWERINGS[name_of(node)](context, *map(argument, given))
    if isinstance(results, Value):
        return _expected(results, context, 0)
    return [result and _expected(result, context, output) for output, result in enumerate(results)]


def _expected(result: Value, context: LoweringContext, output: int) -> Value:
    wanted = context.type(output)
    found = f"opweld would give {show(result.shape)}, not {show(wanted.shape)}"
    decline_unless(may_match(result.shape, wanted.shape), found)
    return cast(result, wanted.dtype)


def symbols_in(node: fx.Node) -> set[str]:
    """The names of the symbols in the node's results and in its arguments."""
    return set().union(*map(_own_symbols, (node, *node.all_input_nodes)))


def _own_symbols(node: fx.Node) -> set[str]:
    found: set[Any] = set()
    for traced in tree_leaves(example(node)):
        for size in sizes_of(traced) or [traced]:
            if isinstance(size, torch.SymInt):
                found |= sympy_symbols(size.node.expr)
            elif size is not None and not isinstance(size, int):
                found |= set(free_symbols(size))
    return {symbol.name for symbol in found}


def sizes_of(given: Any) -> tuple[Any, ...]:
    """The numbers that symbols are read from, in a traced argument or a real one."""
    if isinstance(given, torch.Tensor):
        plain = given.layout == torch.strided and not given.is_nested
        return (*given.shape, *given.stride(), given.storage_offset()) if plain else ()
    return (given,)


def symbols_given(node: fx.Node) -> dict[str, int]:
    """The symbols that are, as they stand, among the node's `sizes_of`; and their positions."""
    sizes = enumerate(sizes_of(example(node)))
    found = ((at, size.node.expr) for at, size in sizes if isinstance(size, torch.SymInt))
    return {expr.name: at for at, expr in found if expr.is_Symbol}
