"""Run a Python program with opweld in place of ONNX Runtime."""

import argparse
import os
import runpy
import sys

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
    add("--weights", choices=("bf16", "int8", "int4"), help="store weights in fewer bits")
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
    if module:
        runpy.run_module(module[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script[0], run_name="__main__")


if __name__ == "__main__":
    main()
