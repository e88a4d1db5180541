"""The entry point, and what each command takes.

A command imports its work only when it is called, so that `--help` need not load the compiler.
"""

import sys
from typing import Annotated

import typer

from opweld.cli import options
from opweld.cli.options import Files, Json, Model, Request, Seed, Shapes, Threads, Weights, Without
from opweld.cli.report import FAILED, INTERRUPTED, printable, write
from opweld.errors import OpweldError
from opweld.version import VERSION

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def main() -> None:
    try:
        app(prog_name="opweld")
    except (OpweldError, MemoryError) as error:
        print(printable(f"opweld: error: {str(error) or 'out of memory'}"), file=sys.stderr)
        sys.exit(FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _print_version(asked: bool) -> None:
    if asked:
        write(f"opweld {VERSION}")
        raise typer.Exit


Version = Annotated[
    bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
]


@app.callback()
def opweld(version: Version = False) -> None:
    """Compile deep-learning graphs to machine code for this CPU."""


@app.command()
def run(
    model: Model = None,
    files: Files = None,
    shapes: Shapes = None,
    threads: Threads = None,
    seed: Seed = 0,
    without: Without = None,
    weights: Weights = None,
    activations: options.Activations = None,
    fpmath_mode: options.FpmathMode = None,
    skip_padding: options.SkipPadding = False,
    check: options.Check = False,
    output: options.Output = None,
    as_json: Json = False,
) -> None:
    """Compile and run a model, and check or save its outputs."""
    from opweld.cli.running import run

    run(Request.of(locals()), check, output).finish(as_json)


@app.command()
def bench(
    model: Model = None,
    files: Files = None,
    shapes: Shapes = None,
    threads: Threads = None,
    seed: Seed = 0,
    without: Without = None,
    weights: Weights = None,
    activations: options.Activations = None,
    fpmath_mode: options.FpmathMode = None,
    skip_padding: options.SkipPadding = False,
    seconds: options.Seconds = 3.0,
    runs: options.Runs = None,
    warmup: options.Warmup = 3,
    as_json: Json = False,
) -> None:
    """Measure compile time, the first run, latency and throughput."""
    from opweld.cli.running import bench

    bench(Request.of(locals()), seconds, runs, warmup).finish(as_json)


@app.command(cls=options.OptionalPage)
def explain(
    model: Model = None,
    files: Files = None,
    shapes: Shapes = None,
    threads: Threads = None,
    seed: Seed = 0,
    without: Without = None,
    weights: Weights = None,
    activations: options.Activations = None,
    fpmath_mode: options.FpmathMode = None,
    skip_padding: options.SkipPadding = False,
    html: options.Page = None,
    seconds: options.Seconds = 1.0,
    as_json: Json = False,
) -> None:
    """Show rewrites, partitions, kernels and layouts, and what was not fused."""
    from opweld.cli.inspecting import explain

    explain(Request.of(locals()), html, seconds).finish(as_json)


@app.command()
def profile(
    model: Model = None,
    files: Files = None,
    shapes: Shapes = None,
    threads: Threads = None,
    seed: Seed = 0,
    without: Without = None,
    weights: Weights = None,
    activations: options.Activations = None,
    fpmath_mode: options.FpmathMode = None,
    skip_padding: options.SkipPadding = False,
    trace: options.Trace = None,
    seconds: options.Seconds = 1.0,
    as_json: Json = False,
) -> None:
    """Show each kernel's time and speed."""
    from opweld.cli.inspecting import profile

    profile(Request.of(locals()), trace, seconds).finish(as_json)


@app.command()
def verify(
    model: Model = None,
    files: Files = None,
    shapes: Shapes = None,
    threads: Threads = None,
    seed: Seed = 0,
    without: Without = None,
    tolerance: options.Tolerance = None,
    as_json: Json = False,
) -> None:
    """Name the first op that differs from the NumPy reference."""
    from opweld.cli.inspecting import verify

    verify(Request.of(locals()), tolerance).finish(as_json)


@app.command()
def compile(
    model: Model = None,
    output: options.Saved = None,
    files: Files = None,
    shapes: Shapes = None,
    threads: Threads = None,
    without: Without = None,
    weights: Weights = None,
    activations: options.Activations = None,
    fpmath_mode: options.FpmathMode = None,
    skip_padding: options.SkipPadding = False,
    isa: options.Isa = None,
    as_json: Json = False,
) -> None:
    """Compile a model into the cache and, with -o, into one file to ship."""
    from opweld.cli.running import compile_ahead

    compile_ahead(Request.of(locals()), output, isa).finish(as_json)


@app.command()
def generate(
    folder: options.Exported,
    prompt: options.Prompt = None,
    raw: options.Raw = False,
    max_new_tokens: options.NewTokens = 128,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    stop: options.Stops = None,
    seed: options.SamplingSeed = None,
    threads: Threads = None,
    weights: Weights = None,
    activations: options.Activations = None,
) -> None:
    """Answer a prompt with a language model, or chat line by line."""
    from opweld.cli.generating import generate
    from opweld.language.model import LanguageModel

    model = LanguageModel(folder, threads=threads, weights=weights, activations=activations)
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    generate(model, prompt, raw, {"max_new_tokens": max_new_tokens, "stop": stop, **sampling})


@app.command()
def info(as_json: Json = False) -> None:
    """Show versions, the CPU, the default threads and the cache."""
    from opweld.cli.machine import info

    info().finish(as_json)


@app.command()
def cache(action: options.CacheAction = "show", as_json: Json = False) -> None:
    """Show or clear the cache of compiled programs and kernels."""
    from opweld.cli.machine import clear_cache, show_cache

    (clear_cache() if action == "clear" else show_cache()).finish(as_json)
