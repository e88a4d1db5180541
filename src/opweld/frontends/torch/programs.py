"""Where a segment's programs come from: the disk cache, or else the compiler.

An entry is known by the segment's graph, the options and every byte of the packed weights. The
graphs that torch traces from one model share a store, so they hold equal packed weights only once.
"""

from collections.abc import Mapping
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from opweld.compiler.compiled_program import CompiledProgram
from opweld.compiler.graph_digest import array_digest, graph_digest
from opweld.compiler.options import Options
from opweld.compiler.pipeline import compile_graph
from opweld.compiler.store import ProgramStore
from opweld.frontends.torch.tensors import array_of
from opweld.ir.graph import IRGraph, Key
from opweld.support import disk_cache
from opweld.support.garbage import collecting_seldom

# A store lives for as long as one of its programs does.
_stores = WeakValueDictionary[object, ProgramStore]()
_homes = WeakKeyDictionary[CompiledProgram, ProgramStore]()


@collecting_seldom()
def program_for(
    graph: IRGraph, weights: Mapping[Key, torch.Tensor], options: Options, may_store: bool
) -> CompiledProgram:
    """With these inputs as constants. It is written to the cache only if it `may_store`."""
    assert options.threads
    # A user's fusion is any Python code, so nothing shows whether it has changed.
    uses_cache = may_store and options.fusions is None and disk_cache.most_bytes() > 0
    # An entry is written while the model runs on, so its program must not read torch's memory.
    constants = {key: array_of(x, is_watched=not uses_cache) for key, x in weights.items()}
    if not uses_cache:
        return compile_graph(graph, constants, options.threads, options=options)
    contents = {key: array_digest(array) for key, array in constants.items()}
    identity = "torch", options.of_code, *sorted(set(contents.values()))
    new = ProgramStore(identity, options.threads, is_secret=True)
    store = _stores.setdefault((identity, options.threads, disk_cache.folder()), new)
    entry = graph_digest(graph), *contents.items()
    program = store.get(entry, is_base=True)
    if not isinstance(program, CompiledProgram):
        program = compile_graph(graph, constants, options.threads, options=options)
        # Another thread or process may have written to the weights meanwhile.
        if all(array_digest(constants[key]) == known for key, known in contents.items()):
            store.put(entry, program, is_base=True)
    _homes[program] = store
    return program
