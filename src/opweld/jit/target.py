"""The CPU that code is planned and compiled for."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from llvmlite import binding

from opweld.errors import require
from opweld.jit.llvm_lock import in_llvm
from opweld.support.hardware import cache_bytes, sysctl

KIB = 1024

_SSE = ("64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2", "sse3", "ssse3", "sse4.1", "sse4.2")
_AVX2 = (*_SSE, "avx", "avx2", "bmi", "bmi2", "f16c", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

_DOTS = {
    "avx2": {"avxvnni": "u8s8"},
    "avx512": {"avx512vnni": "u8s8", "avx512bf16": "bf16"},
    "neon": {"dotprod": "s8s8", "i8mm": "s8s8 matrices", "bf16": "bf16"},
}
# Each base, and how the names of the features that need it begin.
BASES = {
    "avx": ("avx", "fma", "f16c", "vaes", "vpclmul", "sha512", "xop"),
    "avx2": ("avx512", "avx10", "avxvnni", "avxifma", "avxneconvert"),
    "avx512f": ("avx512", "avx10", "amx-avx512"),
    "sve": ("sve", "f32mm", "f64mm"),
}
_HWCAPS = {"dotprod": (16, 20), "i8mm": (26, 13), "bf16": (26, 14)}  # AT_HWCAP or AT_HWCAP2; bit


@dataclass(frozen=True)
class Target:
    """Planners read the first group of fields. The second says which instructions may be used."""

    isa: str
    lanes: int  # f32 elements in a vector register
    registers: int
    fma: bool
    l1_bytes: int = 32 * KIB
    l2_bytes: int = 512 * KIB
    dots: tuple[str, ...] = ()  # narrow products that one instruction sums, as in `_DOTS`

    triple: str = "x86_64-unknown-linux-gnu"
    cpu: str = "x86-64"
    features: tuple[str, ...] = field(default=(), repr=False)

    checks_bounds: bool = False  # the checking mode: test each load and store against its buffer

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def runs_here(self) -> bool:
        """Whether this process may run its code."""
        ours, theirs = (
            (t.is_x86, t.is_arm, "windows" in t.triple, "apple" in t.triple, t.checks_bounds)
            for t in (host(), self)
        )
        return ours == theirs and set(self.features) <= set(host().features)

    def has(self, feature: str) -> bool:
        """Ask before using an intrinsic: one that the CPU lacks aborts the process."""
        return feature in self.features

    def extended(self, *features: str) -> Target:
        """With more instructions, and plans that use the dot products among them."""
        features = tuple(dict.fromkeys((*self.features, *features)))
        usable = {name: dot for name, dot in _DOTS.get(self.isa, {}).items() if name in features}
        return replace(self, features=features, dots=tuple(sorted(set(usable.values()))))

    def hosted(self) -> Target:
        """The same plans in this machine's instructions: slow perhaps, but they can be run."""
        here = host()
        moved = replace(self, triple=here.triple, cpu=here.cpu, features=here.features)
        return replace(moved, checks_bounds=here.checks_bounds)


TARGETS = {
    "baseline": Target("baseline", 4, 16, False, features=_SSE[:7]),
    "avx2": Target("avx2", 8, 16, True, cpu="haswell", features=_AVX2),
    "avx512": Target("avx512", 16, 32, True, cpu="skylake-avx512", features=_AVX512),
    "neon": Target(
        "neon", 4, 32, True, triple="aarch64-unknown-linux-gnu", cpu="generic", features=("neon",)
    ),
}


def named(isa: str) -> Target:
    """Any CPU with that instruction set, on this system if it is of this architecture."""
    require(isa in TARGETS, f"isa is {isa!r}; it must be one of {', '.join(TARGETS)}")
    target = TARGETS[isa]
    return replace(target, triple=host().triple) if target.is_x86 == host().is_x86 else target


def host() -> Target:
    """This machine, with no more than the instruction set that `OPWELD_MAX_ISA` names."""
    found = _detect(os.environ.get("OPWELD_MAX_ISA", "").lower())
    checking = os.environ.get("OPWELD_CHECK_BOUNDS", "")
    require(checking in ("", "0", "1"), f"OPWELD_CHECK_BOUNDS is {checking!r}; it must be 0 or 1")
    return replace(found, checks_bounds=True) if checking == "1" else found


@cache
def _detect(cap: str) -> Target:
    choices = ", ".join(TARGETS)
    require(not cap or cap in TARGETS, f"OPWELD_MAX_ISA is {cap!r}; it must be one of {choices}")
    triple, cpu, features = in_llvm(_this_cpu)
    found = replace(TARGETS["baseline"], triple=triple, cpu=cpu, features=features)
    if found.is_x86:
        usable = [t for t in TARGETS.values() if t.is_x86 and set(t.features) <= set(features)]
        best = usable[-1] if usable else TARGETS["baseline"]
        chosen = [t for t in usable if not cap or t.lanes <= TARGETS[cap].lanes][-1:] or [best]
        plan = chosen[0]
        if plan is not best:
            cpu, features = plan.cpu, plan.features
    else:
        plan = TARGETS["neon" if found.is_arm and cap != "baseline" else "baseline"]
    l1, l2 = cache_bytes(1) or plan.l1_bytes, cache_bytes(2) or plan.l2_bytes
    return replace(
        plan, l1_bytes=l1, l2_bytes=l2, triple=triple, cpu=cpu, features=features
    ).extended()


def _this_cpu() -> tuple[str, str, tuple[str, ...]]:
    try:
        features = tuple(sorted(name for name, on in binding.get_host_cpu_features().items() if on))
    except RuntimeError:  # LLVM cannot tell on some systems
        features = ()
    triple = binding.get_process_triple()
    return triple, binding.get_host_cpu_name(), with_bases((*features, *_arm_dots(triple)))


def with_bases(features: Sequence[str]) -> tuple[str, ...]:
    """Those whose bases are there too. A virtual machine may list "sve2" without "sve", and LLVM
    would take the one to imply the other."""
    absent = (extensions for base, extensions in BASES.items() if base not in features)
    excluded = tuple(prefix for extensions in absent for prefix in extensions)
    return tuple(name for name in dict.fromkeys(features) if not name.startswith(excluded))


def _arm_dots(triple: str) -> tuple[str, ...]:
    """LLVM does not report these. Every Mac with an Arm CPU has the first."""
    if triple.startswith("arm64-apple"):
        others = (
            name for name in ("i8mm", "bf16") if sysctl(f"hw.optional.arm.FEAT_{name.upper()}")
        )
        return "dotprod", *others
    if not triple.startswith("aarch64") or "linux" not in triple:
        return ()
    return tuple(name for name, (word, bit) in _HWCAPS.items() if _auxiliary(word) >> bit & 1)


def _auxiliary(word: int) -> int:
    """From Linux's auxiliary vector, which an emulator fills for the CPU that it emulates."""
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype, getauxval.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
    return int(getauxval(word))
