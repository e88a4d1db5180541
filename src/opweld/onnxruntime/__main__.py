"""Run a Python program with opweld in place of ONNX Runtime."""

import argparse
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

from opweld.compiler.options import COMPRESSIONS, FPMATH_MODES
from opweld.errors import OpweldError
from opweld.onnxruntime import install


def main() -> None:
    """argparse, since importing Typer would take longer than loading a model does."""
    parser = argparse.ArgumentParser(
        "python -m opweld.onnxruntime",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS...]",
        description=__doc__,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--fallback", action="store_true", help="give ONNX Runtime any model that opweld refuses")
    add("--threads", type=int, metavar="N", help="whatever the program asks for")
    add("--seed", type=int, metavar="N", help="of random ops")
    add("--weights", choices=COMPRESSIONS, help="store weights in fewer bits")
    add("--activations", choices=("int8",), help="multiply such weights on integers")
    add("--fpmath-mode", choices=FPMATH_MODES, help="let f32 products err as that type would")
    add("--skip-padding", action="store_true", help="compute only the tokens that the mask keeps")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("script", nargs=argparse.REMAINDER, help="with its arguments")
    options = vars(parser.parse_args())
    module, script = options.pop("module", []), options.pop("script", [])
    if not (module or (script and os.path.exists(script[0]))):
        parser.error(f"there is no file {script[0]!r}" if script else "name a script or a module")
    sys.argv = module + script
    if not module:
        sys.path[0] = os.path.dirname(os.path.realpath(script[0]))
    try:
        install(**options)
    except OpweldError as error:
        parser.error(str(error))
    _run_as_main(sys.argv[0], is_module=bool(module))


def _run_as_main(name: str, is_module: bool) -> None:
    """runpy's public functions restore `__main__` when the program's last line ends, but its
    threads and exit handlers may still need it, as they do to pickle its classes."""
    if not (is_module or name.endswith(".py")):  # perhaps a folder, an archive or bytecode
        runpy.run_path(name, run_name="__main__")
        return
    sys.modules["__main__"] = program = ModuleType("__main__")
    if is_module:
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]  # what `python -m` calls
        return
    program.__file__ = path = os.path.abspath(name)
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(program))


if __name__ == "__main__":
    main()
