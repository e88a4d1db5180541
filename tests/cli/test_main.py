"""Help, errors and exit statuses."""

import os
import subprocess
import sys

import pytest

from opweld.version import VERSION

COMMANDS = ["run", "bench", "explain", "profile", "verify", "info", "cache"]
OPWELD = [sys.executable, "-m", "opweld"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help(opweld, command):
    status, printed, _ = opweld(f"{command} --help")
    assert status == 0 and "--json" in printed and f"  {command} " in opweld("-h").out


def test_version(opweld):
    assert opweld("--version") == (0, f"opweld {VERSION}\n", "")


def test_help_does_not_load_the_compiler():
    command = [sys.executable, "-X", "importtime", "-m", "opweld", "explain", "--help"]
    loaded = set(subprocess.run(command, capture_output=True, text=True).stderr.split())
    assert "typer" in loaded and not loaded & {"numpy", "llvmlite", "onnx"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run missing.onnx", "missing.onnx"),
        ("explain junk.onnx", "junk.onnx"),
        ("verify junk.json", "junk.json"),
        ("verify .", "."),
        ("run model.onnx --shape z=1x64", "there is no input 'z'"),
        ("verify model.onnx --shape x=1x63", "input 'x' has shape [1, 63]"),
        ("bench model.onnx --shape x=9999999999999x64", "does not fit in memory"),
        ("run model.onnx --input x.npy", "say which input"),
        ("run model.onnx --input x=x.npy --shape x=4x64", "leave out --shape"),
        ("verify model.onnx --input x=junk.onnx", "cannot read 'junk.onnx'"),
        ("explain model.onnx --without matmull", "did you mean 'matmul'"),
        ("run model.onnx --output missing/out.npz", "missing/out.npz: cannot write it"),
    ],
)
def test_bad_input_is_one_line_on_standard_error_and_status_1(opweld, line, message):
    status, printed, error = opweld(f"{line} --json")
    assert (status, printed, error.count("\n")) == (1, "", 1)
    assert error.startswith("opweld: error: ") and message in error


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Commands:"),
        ("transpile", "No such command"),
        ("run model.onnx --fast", "--fast"),
        ("run model.onnx --threads 0", "--threads"),
        ("run model.onnx --shape x=big", "write it as name=1x128"),
        ("run model.onnx --output model.onnx", "must end in .npz"),
        ("explain model.onnx --weights int3", "int8"),
        ("explain model.onnx --html page.txt", "page.txt"),
        ("bench model.onnx --seconds nan", "--seconds"),
        ("cache burn", "clear"),
    ],
)
def test_wrong_usage_is_status_2(opweld, line, message):
    status, printed, error = opweld(line)
    assert (status, printed) == (2, "") and message in error


def test_a_closed_pipe_ends_it_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        done = subprocess.run([*OPWELD, "cache"], stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_ctrl_c_ends_it_quietly():
    script = """
import os, signal
from opweld.cli import main, running
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
times = running._times
running._times = lambda *args: (signal.setitimer(signal.ITIMER_REAL, 0.05), times(*args))[1]
main.main()
"""
    command = [sys.executable, "-c", script, "bench", "model.onnx", "--runs", "10000000"]
    done = subprocess.run(command, capture_output=True, timeout=100)
    assert (done.returncode, done.stdout, done.stderr) == (130, b"", b"")
