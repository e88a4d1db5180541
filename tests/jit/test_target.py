from dataclasses import replace

import numpy as np
import pytest

from opweld import OpweldError, ops
from opweld.jit import target as targets
from opweld.jit.machine import Source
from opweld.jit.target import TARGETS, host
from opweld.lowering.lower import lower
from opweld.runtime import scheduler
from tests.helpers import build, check, normal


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
    ("triple", "flags", "dots"),
    [
        ("aarch64-unknown-linux-gnu", "fp asimd crc32", ()),
        ("aarch64-unknown-linux-gnu", "fp asimd asimddp svebf16", ("s8s8",)),
        ("aarch64-unknown-linux-gnu", "fp asimd asimddp sve i8mm bf16", ("bf16", "s8s8")),
        ("arm64-apple-darwin24.0.0", "", ("s8s8",)),
    ],
)
def test_arm_dot_products_are_found(triple, flags, dots, tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "CPU_INFO", tmp_path / "cpuinfo")
    targets.CPU_INFO.write_text(f"processor\t: 0\nFeatures\t: {flags}\nCPU part\t: 0xd40\n")
    assert TARGETS["neon"].extended(*targets._arm_dots(triple)).dots == dots


def test_arm_times_steps_by_the_counter_that_programs_may_read():
    assert "CNTVCT_EL0" in Source(scheduler.run_job, 1, TARGETS["neon"]).assembly()


def test_the_name_of_an_arm_cpu_does_not_turn_sve_on():
    graph, _ = build(lambda x: x + x, normal(9), shapes=[("n",)])
    target = replace(TARGETS["neon"], cpu="neoverse-v1")
    (kernel,) = lower(graph.to_ir(), target, 1).kernels
    assert "ld1w" not in kernel.source(target).assembly()
    assert "ld1w" in kernel.source(target.extended("sve")).assembly()


@pytest.mark.parametrize("isa", sorted(TARGETS))
@pytest.mark.parametrize("wide", [np.int32, np.int64])
def test_three_integers_narrow_to_bytes_on_every_cpu(isa, wide):
    graph, _ = build(lambda x: ops.Cast()(x * x + 1, dtype="u8"), np.ones(3, wide))
    (kernel,) = lower(graph.to_ir(), TARGETS[isa], 1).kernels
    assert kernel.source(TARGETS[isa]).object_code().startswith(b"\x7fELF")
