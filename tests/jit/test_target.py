import ctypes
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from opweld import OpweldError, ops
from opweld.jit import target as targets
from opweld.jit.control import loop
from opweld.jit.elf import link
from opweld.jit.machine import Source
from opweld.jit.memory import Pointer, stack
from opweld.jit.target import TARGETS, host
from opweld.lowering.lower import lower
from opweld.runtime import scheduler
from opweld.tensor.dtypes import s64
from tests.helpers import build, check, normal
from tests.kernels.gemm.test_formats import ALL, integers


@pytest.mark.parametrize("cap", sorted(TARGETS))
def test_a_cap_never_widens_the_target(cap, monkeypatch):
    monkeypatch.delenv("OPWELD_MAX_ISA", raising=False)
    best = host()
    monkeypatch.setenv("OPWELD_MAX_ISA", cap)
    assert host().lanes == min(best.lanes, TARGETS[cap].lanes)
    check(lambda a, b: ops.GELU()(a @ b), normal(7, 9), normal(9, 21))


def test_the_baseline_needs_no_fma_and_no_library():
    graph, _ = build(lambda a, b: ops.GELU()(a @ b), normal(7, 9), normal(9, 21))
    for kernel in lower(graph.to_ir(), TARGETS["baseline"], 1).kernels:
        assembly = kernel.source(TARGETS["baseline"]).assembly()
        assert "vfmadd" not in assembly and "call" not in assembly


def test_an_unknown_cap_lists_the_choices(monkeypatch):
    monkeypatch.setenv("OPWELD_MAX_ISA", "mmx")
    with pytest.raises(OpweldError, match=r"'mmx'.*baseline, avx2, avx512, neon"):
        host()


@pytest.mark.parametrize("isa", sorted(TARGETS))
def test_the_thread_pool_and_a_small_network_compile_for_every_cpu(isa):
    def network(x):
        window = {"strides": (2, 2), "pads_begin": (1, 1), "pads_end": (1, 1)}
        x = ops.Convolution(**window, dilations=(1, 1))(x, normal(3, 3, 5, 24))
        return ops.SoftMax(axis=-1)(ops.MaxPool(**window, kernel=(3, 3))(ops.GELU()(x)))

    target, (graph, _) = TARGETS[isa], build(network, normal(1, 9, 9, 5), shapes=[("n", 9, "w", 5)])
    sources = [kernel.source(target) for kernel in lower(graph.to_ir(), target, 2).kernels]
    sources += [Source(scheduler.run_job, 1, target), Source(scheduler.worker_loop, 1, target)]
    assert all(source.object_code().startswith(b"\x7fELF") for source in sources)


@pytest.mark.parametrize(
    ("triple", "words", "dots"),
    [
        ("aarch64-unknown-linux-gnu", {16: 0xFF, 26: 0}, ()),
        ("aarch64-unknown-linux-gnu", {16: 1 << 20, 26: 1 << 12}, ("s8s8",)),
        (
            "aarch64-unknown-linux-gnu",
            {16: 1 << 20, 26: 3 << 13},
            ("bf16", "s8s8", "s8s8 matrices"),
        ),
        ("arm64-apple-darwin24.0.0", {}, ("s8s8",)),
        ("arm64-apple-darwin24.0.0", {"hw.optional.arm.FEAT_I8MM": 1}, ("s8s8", "s8s8 matrices")),
    ],
)
def test_arm_dot_products_are_found(triple, words, dots, monkeypatch):
    monkeypatch.setattr(targets, "_auxiliary", words.get)
    monkeypatch.setattr(targets, "sysctl", words.get)
    assert TARGETS["neon"].extended(*targets._arm_dots(triple)).dots == dots


def test_no_feature_is_on_without_its_base():
    assert targets.with_bases(["neon", "sve2", "sve2-aes", "i8mm"]) == ("neon", "i8mm")
    assert targets.with_bases(["sve", "sve2"]) == ("sve", "sve2")
    assert targets.with_bases(["sse2", "avx2", "fma", "avx512vnni"]) == ("sse2",)
    assert targets.with_bases(["avx", "avx2", "avx512vnni"]) == ("avx", "avx2")


def assembly_of(function, target, *arrays):
    graph, _ = build(function, *arrays)
    return "".join(k.source(target).assembly() for k in lower(graph.to_ir(), target, 1).kernels)


def test_windows_keeps_its_callers_vector_registers():
    target = replace(TARGETS["avx2"], triple="x86_64-pc-windows-msvc")
    assembly = assembly_of(lambda a, b: a @ b, target, normal(12, 64), normal(64, 16))
    assert all(re.search(rf"%xmm{n}, \d*\(%rsp\)", assembly) for n in range(6, 15))


@pytest.mark.parametrize(
    ("isa", "triple", "probe"),
    [("avx2", "x86_64-pc-windows-msvc", "__chkstk"), ("neon", "arm64-apple-darwin24", "xzr, [sp]")],
)
def test_a_large_frame_is_probed(isa, triple, probe):
    source = Source(large_frame, 1, replace(TARGETS[isa], triple=triple))
    assert probe in source.assembly()
    assert link(source.object_code()).image


def large_frame(address):
    frame = stack(1 << 17).cast(s64)
    with loop(0, 1 << 14) as i:
        frame[i] = i + 1
    result = Pointer.at(address, s64)
    result[0] = frame[result[0]]


def test_a_large_frame_runs_on_a_fresh_thread():
    code, word = link(Source(large_frame, 1, host()).object_code()), ctypes.c_int64(12345)
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run, ctypes.addressof(word)).result()
    assert word.value == 12346


def test_apple_keeps_x18():
    target = replace(TARGETS["neon"], triple="arm64-apple-darwin24")
    window = {"strides": (1, 1), "pads_begin": (1, 1), "pads_end": (1, 1), "dilations": (1, 1)}
    convolution = partial(assembly_of, ops.Convolution(**window))
    operands = normal(1, 9, 9, 5), normal(3, 3, 5, 24)
    assert "x18" in convolution(TARGETS["neon"], *operands)
    assert "x18" not in convolution(target, *operands)


def test_i8mm_multiplies_matrices():
    codes = np.ones((16, 16), np.int8)
    product = assembly_of(lambda a, b: integers(a) @ integers(b), ALL["i8mm"], codes, codes)
    assert "smmla" in product


def test_arm_times_steps_by_the_counter_that_programs_may_read():
    assert "CNTVCT_EL0" in Source(scheduler.run_job, 1, TARGETS["neon"]).assembly()


def test_the_name_of_an_arm_cpu_does_not_turn_sve_on():
    graph, _ = build(lambda x: x + x, normal(9), shapes=[("n",)])
    target = replace(TARGETS["neon"], cpu="neoverse-v1")
    (kernel,) = lower(graph.to_ir(), target, 1).kernels
    assert "ld1w" not in kernel.source(target).assembly()
    assert "ld1w" not in kernel.source(target.extended("sve2")).assembly()
    assert "ld1w" in kernel.source(target.extended("sve")).assembly()


@pytest.mark.parametrize("isa", sorted(TARGETS))
@pytest.mark.parametrize("wide", [np.int32, np.int64])
def test_three_integers_narrow_to_bytes_on_every_cpu(isa, wide):
    graph, _ = build(lambda x: ops.Cast()(x * x + 1, dtype="u8"), np.ones(3, wide))
    (kernel,) = lower(graph.to_ir(), TARGETS[isa], 1).kernels
    assert kernel.source(TARGETS[isa]).object_code().startswith(b"\x7fELF")
