"""From a traced function to an object file. It is ELF on every system, for `elf.py` to link."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import binding

from opweld.jit import trace
from opweld.jit.elf import ENTRY
from opweld.jit.llvm_lock import in_llvm
from opweld.jit.target import BASES, Target, host
from opweld.jit.values import Val
from opweld.tensor.dtypes import s64

LLVM_VERSION = binding.llvm_version_info

# Without these, LLVM splits 512-bit vectors in two on CPUs that it tunes for 256.
_WIDE_VECTORS = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
# A large frame touches its pages in order, which is how Windows and macOS grow a stack.
_STACK_PROBES = '"probe-stack"="inline-asm"'


class Source:
    """LLVM's form of `void entry(i64, ...)`, made by running `body` on traced arguments."""

    def __init__(self, body: Callable[..., None], arity: int, target: Target) -> None:
        module = trace.new_module(target)
        with trace.function(module, ENTRY, arity, target) as args:
            body(*(Val(arg, s64) for arg in args))
        probes = _STACK_PROBES if target.is_arm and "linux" not in target.triple else ""
        self.text = str(module).replace("nounwind", f"nounwind {_WIDE_VECTORS} {probes}", 1)
        self.target = target

    def object_code(self) -> bytes:
        return bytes(in_llvm(lambda: self._emit(_machine(self.target).emit_object)))

    def assembly(self) -> str:
        return str(in_llvm(lambda: self._emit(_machine(self.target).emit_assembly)))

    def _emit(self, emit: Callable[[Any], Any]) -> Any:
        # No optimisation pipeline runs: kernels are traced already unrolled, vectorised and
        # hoisted, and on them it doubles the compile time for nothing.
        with binding.create_context() as context:
            with binding.parse_assembly(self.text, context) as module:
                module.triple = _machine(self.target).triple
                module.data_layout = str(_machine(self.target).target_data)
                module.verify()
                with _without_strength_reduction():
                    return emit(module)


@contextmanager
def _without_strength_reduction() -> Iterator[None]:
    """LLVM's loop strength reduction is as slow as all other passes together, and gains nothing.

    The option is the whole process's, so it is set only while this thread holds LLVM's lock.
    """
    binding.set_option("opweld", "-disable-lsr=true")
    try:
        yield
    finally:
        binding.set_option("opweld", "-disable-lsr=false")


@cache
def _machine(target: Target) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    # A CPU's name implies features that a virtual machine may have turned off. They go last, since
    # turning one off also turns off all that need it.
    features = [f"+{name}" for name in target.features]
    bases = [name for name in BASES if name.startswith("avx") == target.is_x86]
    features += [f"-{name}" for name in bases if not target.has(name)]
    if target.is_x86 and target.cpu == host().cpu:
        features += [f"-{name}" for name, on in binding.get_host_cpu_features().items() if not on]
    if target.is_arm and "linux" not in target.triple:
        features.append("+reserve-x18")  # macOS and Windows keep it for themselves
    return binding.Target.from_triple(_elf_triple(target)).create_target_machine(
        target.cpu, ",".join(features), opt=2, reloc="pic", codemodel="small"
    )


def _elf_triple(target: Target) -> str:
    """On words alone, only Windows on x86 has a calling convention other than that of Linux.

    There, LLVM saves the vector registers that a callee must, and calls `__chkstk` for a large
    frame.
    """
    if "linux" in target.triple or not (target.is_x86 or target.is_arm):
        return target.triple
    if target.is_arm:
        return "aarch64-unknown-linux-gnu"
    return (
        "x86_64-pc-windows-msvc-elf" if "windows" in target.triple else "x86_64-unknown-linux-gnu"
    )
