import ctypes

import numpy as np
import pytest

from opweld import ops
from opweld.jit.elf import link
from opweld.jit.machine import Source
from opweld.jit.memory import Pointer
from opweld.jit.target import TARGETS, host
from opweld.jit.trace import call
from opweld.jit.values import Val
from opweld.lowering.lower import lower
from opweld.tensor.dtypes import f32
from tests.helpers import build, normal


def cube_root(address):
    cell = Pointer.at(address, f32)
    x = cell.load() + 0.25
    cell.store(Val(call("cbrtf", x.ir.type, x.ir), f32))


def test_code_finds_its_constants_and_c_functions():
    code, cell = link(Source(cube_root, 1, host()).object_code()), np.float32([26.75])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address)(cell.ctypes.data)
    assert [name for _, name in code.imports] == ["cbrtf"] and cell[0] == pytest.approx(3)


@pytest.mark.parametrize("isa", TARGETS)
def test_the_code_of_every_cpu_links(isa):
    graph, _ = build(lambda x: ops.GELU()(x).transpose(1, 0), normal(17, 33))
    kernels = lower(graph.to_ir(), TARGETS[isa], 1).kernels
    sources = [Source(cube_root, 1, TARGETS[isa]), *(k.source(TARGETS[isa]) for k in kernels)]
    assert all(link(source.object_code()).image for source in sources)
