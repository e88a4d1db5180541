"""`opweld info` and `opweld cache`."""

import math
import os
import platform
from importlib import metadata

from opweld.cli.report import Report
from opweld.compiler.report.explanation import counted
from opweld.errors import InvalidError
from opweld.jit.machine import LLVM_VERSION
from opweld.jit.target import host
from opweld.runtime.limits import default_threads, memory_limit
from opweld.support import disk_cache
from opweld.tensor.owners import MAPPING_LOCKS
from opweld.version import VERSION

PACKAGES = ("llvmlite", "numpy", "ml_dtypes", "onnx", "torch")


def info() -> Report:
    report, target = Report(), host()
    llvm = ".".join(map(str, LLVM_VERSION))
    versions = {"opweld": VERSION, "python": platform.python_version(), "llvm": llvm}
    versions |= {package: found for package in PACKAGES if (found := _version(package))}
    installed = ", ".join(f"{name} {version}" for name, version in versions.items())
    report.add("versions", installed, versions=versions)
    report.add("system", platform.platform(), system=platform.platform())
    report.add("cpu", f"{target.cpu} ({target.triple})", cpu=target.cpu, triple=target.triple)

    isa = f"{target.isa}, {target.registers} registers of {target.lanes} floats"
    if target.dots:
        isa += f", dot products of {' and '.join(target.dots)}"
    if cap := os.environ.get("OPWELD_MAX_ISA"):
        isa += f" (OPWELD_MAX_ISA is {cap})"
    report.add("isa", isa, isa=target.isa, lanes=target.lanes, registers=target.registers)
    report.data |= {"dots": target.dots, "features": target.features}

    l1, l2, memory = target.l1_bytes, target.l2_bytes, memory_limit()
    report.add("cpu caches", f"L1 {_size(l1)}, L2 {_size(l2)}", l1_bytes=l1, l2_bytes=l2)
    report.add("memory", _size(memory) if memory < math.inf else "unknown", memory_bytes=memory)
    threads, reason = default_threads()
    report.add("threads", f"{threads}, from {reason}", threads=threads, threads_from=reason)
    kernels = show_cache()
    return Report(report.lines + kernels.lines, report.data | {"cache": kernels.data})


def show_cache() -> Report:
    sizes = [status.st_size for _, status in disk_cache.entries()]
    report, folder, count, nbytes = Report(), str(disk_cache.folder()), len(sizes), sum(sizes)
    report.add("cache", folder, folder=folder)
    usage = f"{counted(count, 'file')}, {_size(nbytes)} of at most {_size(disk_cache.most_bytes())}"
    report.add("cache size", usage, files=count, bytes=nbytes, most_bytes=disk_cache.most_bytes())
    return report


def clear_cache() -> Report:
    """Other processes may be adding entries meanwhile, which is no failure."""
    sizes = {path: status.st_size for path, status in disk_cache.entries()}
    disk_cache.trim(0)
    if stuck := sum(map(os.path.lexists, sizes)):
        files = f"{counted(stuck, 'file')} in {disk_cache.folder()}"
        in_use = "end the programs that use them, or " if MAPPING_LOCKS else ""
        raise InvalidError(f"cannot delete {files}; {in_use}check the folder's permissions")
    report, count, nbytes = show_cache(), len(sizes), sum(sizes.values())
    removed = f"{counted(count, 'file')}, {_size(nbytes)}"
    report.add("removed", removed, removed_files=count, removed_bytes=nbytes)
    return report


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _size(nbytes: float) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= size:
            return f"{round(nbytes / size, 1):g} {unit}"
    return f"{nbytes} bytes"
