"""Give a graph's results the strides that they have in eager mode.

Traced strides come from decompositions and shape functions, which often stray from the kernels'.
Only the kernels know, so the graph is run once while compiling, on zeros. Where a result's axes
turn out to lie in another order, a copy is traced. It costs nothing in a program, whose kernels
write straight into the copy's layout.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch._ops import OperatorBase, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map

_PURE_MODULES = {"_operator", "builtins", "torch", "torch._tensor", "torch.functional"}
_PURE_MODULES |= {
    "torch.nn.functional",
    *(f"torch._C._{n}" for n in ("nn", "fft", "linalg", "special")),
}


def keep_eager_strides(module: fx.GraphModule) -> None:
    """`module` is the graph that Dynamo captured. It is changed in place."""
    graph = module.graph
    makers: dict[int, fx.Node] = {}  # the first node that holds each storage
    for node in graph.nodes:
        if _is_plain(_example(node)):
            makers.setdefault(_storage(node), node)
    outputs = [y for y in graph.output_node().all_input_nodes if _is_plain(_example(y))]
    # What these ops read or alias depends on strides, so their operands need eager's too.
    sensitive = (node for node in graph.nodes if _name(node) in ("as_strided", "contiguous"))
    operands = [x for node in sensitive for x in node.all_input_nodes if _is_plain(_example(x))]
    results = dict.fromkeys(makers[_storage(y)] for y in (*outputs, *operands))
    wanted = [y for y in results if y.op.startswith("call") and _example(y).ndim > 1]
    if not wanted:
        return
    eager = _EagerRun(module, wanted)
    with torch.random.fork_rng([]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        eager.run()
    for node, order in eager.orders.items():
        users = list(node.users)
        with graph.inserting_after(node):
            arranged = graph.call_function(_arranged, (node, order))
        arranged.meta = dict(node.meta)
        for user in users:
            user.replace_input_with(node, arranged)
    module.recompile()


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _name(node: fx.Node) -> object:
    return getattr(node.target, "__name__", node.target)


def _storage(node: fx.Node) -> int:
    return int(_example(node).untyped_storage()._cdata)


def _hint(size: Any) -> Any:
    """The value at the sizes being compiled for, or None if it depends on data. Adds no guard."""
    symbolic = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
    return size.node.hint if symbolic else size


def _is_plain(x: object) -> bool:
    if type(x) is not FakeTensor or x.layout != torch.strided or x.is_nested or not x.is_cpu:
        return False
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(x)
    return not wrapped and None not in map(_hint, (*x.shape, *x.stride()))


def _lies_in(x: Tensor, order: Sequence[int]) -> bool:
    """Whether the tensor is dense, with its axes in this order from the outermost."""
    step = 1
    for axis in reversed(order):
        if _hint(x.stride(axis)) != step:
            return False
        step *= max(_hint(x.shape[axis]), 1)
    return True


def _arranged(x: Tensor, order: Sequence[int]) -> Tensor:
    if _lies_in(x, order):
        return x
    return torch.empty_permuted(x.shape, list(order), dtype=x.dtype, device=x.device).copy_(x)


def _zeros(example: Any) -> Any:
    """What stands for a traced value. Its pages take no memory until they are written."""
    if isinstance(example, torch.Size):
        return tuple(map(_hint, example))
    if not _is_plain(example):
        return None if isinstance(example, Tensor) else _hint(example)
    shape, strides = [*map(_hint, example.shape)], [*map(_hint, example.stride())]
    span = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
    memory = torch.from_numpy(np.zeros(span * example.itemsize, np.uint8)).view(example.dtype)
    return memory.as_strided(shape, strides)


def _real(value: Any) -> Any:
    return _zeros(value) if isinstance(value, FakeTensor) else value


def _is_pure(node: fx.Node) -> bool:
    """Whether it is one of torch's own tensor ops. A custom op may have effects to repeat."""
    target: Any = node.target
    results = [x for x in tree_leaves(_example(node)) if isinstance(x, Tensor)]
    if not results or not all(map(_is_plain, results)):
        return False
    if node.op == "call_method":
        return _is_plain(_example(node.all_input_nodes[0]))
    if isinstance(target, OpOverloadPacket | OperatorBase):
        return str(target).startswith(("aten.", "prims."))
    return node.op == "call_function" and getattr(target, "__module__", None) in _PURE_MODULES


class _EagerRun(fx.Interpreter):
    """Finds the order in memory of the axes of each `wanted` node's result.

    A node that need not run has its traced value, which becomes zeros once another one reads it.
    """

    def __init__(self, module: fx.GraphModule, wanted: Sequence[fx.Node]) -> None:
        super().__init__(module)
        self._wanted, self.orders = set(wanted), dict[fx.Node, list[int]]()

    def run_node(self, n: fx.Node) -> Any:
        y = self._result(n)
        if n in self._wanted and isinstance(y := _real(y), Tensor):
            keys = [(-step, size == 1) for size, step in zip(y.shape, y.stride(), strict=True)]
            order = sorted(range(y.ndim), key=keys.__getitem__)
            if _lies_in(y, order):
                self.orders[n] = order
        return y

    def _result(self, node: fx.Node) -> Any:
        if node.op == "placeholder" and (given := next(self.args_iter, None)) is not None:
            return given
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            self._fill_inputs(node)
            body = self.fetch_attr(str(node.all_input_nodes[0].target))
            arguments, _ = self.fetch_args_kwargs_from_env(node)
            return _EagerRun(body, []).run(*arguments[1:])
        if node.op == "output":
            self._fill_inputs(node)
            return super().run_node(node)
        if _is_pure(node) and not self._is_row_major(node):
            self._fill_inputs(node)
            try:
                return super().run_node(node)
            except Exception:  # zeros do not suit every op
                if node.target in ("view", "view_as"):  # it was traced for the other strides
                    self.orders.pop(node.all_input_nodes[0], None)
        example = _example(node)
        return example if _is_plain(example) else tree_map(_zeros, example)

    def _fill_inputs(self, node: fx.Node) -> None:
        self.env.update({x: _real(self.env[x]) for x in node.all_input_nodes})

    def _is_row_major(self, node: fx.Node) -> bool:
        """Such a node need not run, which spares most of a model's arithmetic."""
        if not _is_plain(_example(node)):
            return False
        values = tree_leaves([_example(node), *(self.env[x] for x in node.all_input_nodes)])
        return all(_lies_in(x, range(x.ndim)) for x in values if isinstance(x, Tensor))
