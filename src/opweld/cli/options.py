"""The arguments and options of the commands. A malformed one ends with status 2."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import typer
from typer.core import TyperCommand

Compression = Literal["bf16", "int8", "int4"]
Mode = Literal["strict", "tf32", "bf16", "f16", "any"]


class NamedShape:
    """What `--shape name=1x128` says."""

    def __init__(self, text: str) -> None:
        self.name, _, sizes = text.rpartition("=")
        if not (self.name and re.fullmatch(r"[0-9]{1,18}(x[0-9]{1,18})*", sizes)):
            raise typer.BadParameter(f"{text!r}; write it as name=1x128")
        self.shape = tuple(map(int, sizes.split("x")))


def finite(number: float | None) -> float | None:
    if number is not None and not math.isfinite(number):
        raise typer.BadParameter(f"{number} is not a finite number")
    return number


def npz_file(path: Path | None) -> Path | None:
    if path and path.suffix != ".npz":
        raise typer.BadParameter(f"{str(path)!r} must end in .npz")
    return path


class OptionalPage(TyperCommand):
    """Lets `--html` stand alone, which Typer cannot express, by making it `--html=`.

    The next word is its file only if it is named like a page, so a model is never overwritten.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = list(args)
        for at, (word, following) in enumerate(zip(args, [*args[1:], ""], strict=False)):
            if word == "--html" and not following.lower().endswith((".html", ".htm")):
                words[at] = "--html="
        return super().parse_args(ctx, words)


Model = Annotated[
    Path | None,
    typer.Argument(
        help="ONNX, Graph JSON or a saved .opweld file. Without one, a built-in ResNet-50."
    ),
]
Files = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="FILE", help="name=file.npy, or file.npz. Others are random."),
]
Shapes = Annotated[
    list[NamedShape] | None,
    typer.Option("--shape", parser=NamedShape, metavar="NAME=1x128", help="Of a random input."),
]
Threads = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="`opweld info` shows the default.")
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="Of random inputs and ops.")]
Without = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A fusion or a rewrite to leave out.")
]
Weights = Annotated[
    Compression | None, typer.Option(help="Store the weights of products in fewer bits.")
]
Activations = Annotated[
    Literal["int8"] | None, typer.Option(help="Multiply 8-bit and 4-bit weights on integers.")
]
FpmathMode = Annotated[Mode | None, typer.Option(help="Let f32 products err as that type would.")]
SkipPadding = Annotated[
    bool, typer.Option("--skip-padding", help="Compute only the tokens that the mask keeps.")
]
Seconds = Annotated[
    float, typer.Option(min=0, callback=finite, metavar="S", help="How long to measure for.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of text.")]

Check = Annotated[bool, typer.Option(help="Compare with the NumPy reference.", show_default=False)]
Output = Annotated[
    Path | None, typer.Option(callback=npz_file, metavar="FILE.npz", help="Save the outputs.")
]
Saved = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE.opweld", help="Save the program.")
]
Isa = Annotated[
    Literal["baseline", "avx2", "avx512", "neon"] | None,
    typer.Option(help="Save it for any CPU with these instructions, not for this one."),
]
Runs = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Measure this many runs, however long.")
]
Warmup = Annotated[int, typer.Option(min=0, metavar="N", help="Untimed runs after the first.")]
Page = Annotated[
    str | None,
    typer.Option(
        metavar="[FILE.html]",
        help="Profile, and write a page with the graph. By default it is named after the model.",
    ),
]
Trace = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace.")]
Tolerance = Annotated[
    float | None,
    typer.Option(
        min=0,
        callback=finite,
        metavar="SHARE",
        help="The error allowed, as a share of a tensor's largest value: by default 1e-4 for f32.",
    ),
]
Exported = Annotated[Path, typer.Argument(help="From onnxruntime-genai's builder or optimum.")]
Prompt = Annotated[str | None, typer.Argument(help="Without one, each line of input is a turn.")]
Raw = Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")]
NewTokens = Annotated[int, typer.Option(min=0, metavar="N", help="In each answer.")]
Temperature = Annotated[float, typer.Option(metavar="T", help="0 takes the likeliest token.")]
TopK = Annotated[int | None, typer.Option(metavar="N", help="Sample from so many tokens.")]
TopP = Annotated[float | None, typer.Option(metavar="P", help="Or from so much probability.")]
Stops = Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End the answer before it.")]
SamplingSeed = Annotated[int | None, typer.Option(min=0, metavar="N", help="Of the sampling.")]
CacheAction = Annotated[Literal["show", "clear"], typer.Argument(help="What to do with it.")]


class Request(NamedTuple):
    """A model, how to compile it, and what to feed it."""

    model: Path | None
    files: Sequence[str] | None
    shapes: Sequence[NamedShape] | None
    threads: int | None
    seed: int | None = None
    without: Sequence[str] | None = None
    weights: Compression | None = None
    activations: Literal["int8"] | None = None
    fpmath_mode: Mode | None = None
    skip_padding: bool = False

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Request":
        """From those of a command's arguments that have its fields' names."""
        return cls(**{name: arguments[name] for name in cls._fields if name in arguments})
