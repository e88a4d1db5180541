"""The commands and options that the released manual shows are still accepted."""

import json
import re
import subprocess
import sys

import pytest

from opweld.cli import running
from opweld.cli.main import main
from tests.released.pages import PROSE, TEXT, blocks, quoted, table

WITH_MODEL = ["run", "bench", "explain", "profile", "verify"]
BRIEFLY = {"bench": " --seconds 0.01", "profile": " --seconds 0.01", "explain": " --seconds 0.01"}
VALUES = {  # for each option, the ways to give it that the manual shows
    "--input": ["attention_mask=mask.npy", "inputs.npz"],
    "--shape": ["input_ids=1x128"],
    "--seed": ["1"],
    "--threads": ["1"],
    "--without": ["matmul"],
    "--weights": ["bf16", "int8", "int4"],
    "--check": [""],
    "--output": ["outputs.npz"],
    "--seconds": ["0.01"],
    "--runs": ["2"],
    "--warmup": ["1"],
    "--html": ["", "page.html"],
    "--trace": ["trace.json"],
    "--tolerance": ["0.1"],
}


@pytest.fixture
def opweld(monkeypatch, capsys, tmp_path):
    """Run a command that must succeed, on a kernel cache of its own, and return what it printed."""
    monkeypatch.setattr(running, "TIMING_SECONDS", 0)
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "kernels"))

    def call(line):
        command, _, rest = line.partition(" ")
        words = f"{command}{BRIEFLY.get(command, '')} {rest}".split()
        monkeypatch.setattr(sys, "argv", ["opweld", *words])
        with pytest.raises(SystemExit) as end:
            main()
        out, err = capsys.readouterr()
        assert end.value.code == 0, f"opweld {line}: {err}"
        return out

    return call


def test_whole_commands_run(opweld):
    lines = {*quoted(PROSE), *"".join(blocks(TEXT, "sh")).splitlines()}
    lines = sorted(line.removeprefix("opweld ") for line in lines if line.startswith("opweld "))
    for line in lines:
        assert opweld(line.replace("MODEL", "model.onnx") + " model.onnx" * (line == "run"))
    assert len(lines) == 14


def test_each_option_is_accepted_by_its_commands(opweld):
    everywhere = {"all with a model": WITH_MODEL, "all with a model but `verify`": WITH_MODEL[:-1]}
    lines = []
    for shown, commands, _ in table("command.md", "Option"):
        option = re.search(r"--\w+", shown)[0]
        for command in everywhere.get(commands) or quoted(commands):
            name, _, flag = command.partition(" ")
            lines += [f"{name} model.onnx {flag} {option} {value}" for value in VALUES[option]]
    for line in lines:
        assert opweld(line)
    assert len(lines) == 53
    assert set(re.findall(r"--[a-z]+", TEXT)) - set(VALUES) == {
        *("--help", "--json", "--version"),
        *("--onednn", "--turns"),  # the benchmarks'
    }


def test_each_command_has_help_and_its_json_keys(opweld):
    counts = []
    for command, keys in table("command.md", "Command | Keys"):
        (name,), always = quoted(command), quoted(re.split(r"[;.]", keys)[0])
        assert "Usage" in opweld(f"{name} --help")
        printed = json.loads(opweld(f"{name} --json" + " model.onnx" * (name in WITH_MODEL)))
        assert set(always) <= set(printed), name
        counts.append(len(always))
    assert counts == [6, 8, 4, 4, 4, 15, 4]


def test_the_module_is_the_same_command(opweld):
    printed = subprocess.check_output([sys.executable, "-m", "opweld", "--version"], text=True)
    assert printed == opweld("--version")
