"""Race torch.compile's backends, opweld and Inductor: `python -m benchmarks.inductor [MODEL...]`.

Inductor has freezing on. Both start with empty caches, and opweld with nothing on PATH.
"""

import os
from functools import partial

from benchmarks import engines
from benchmarks.models import images, prompt, sentences
from benchmarks.tables import parse_spec, tabulate

MODELS = {  # transformers' class, the repository, and the inputs
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50", images),
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", sentences),
    "vit": ("AutoModelForImageClassification", "google/vit-base-patch16-224", images),
    "distilgpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2", prompt),
}
HEADING = """\
| Model | opweld, ms | Inductor | Eager | Speed-up | Error | First call, s | Sooner |
|---|--:|--:|--:|--:|--:|--:|--:|"""
LEGEND = """
Speed-up is over Inductor. Error is opweld's against eager, relative to the largest output.
First call: opweld / Inductor, with empty caches."""


def with_torch(backend, name, grows=False):
    """Importing and loading the model are not timed, for any backend."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(os.environ["OPWELD_CACHE_DIR"], backend)
    os.environ["TORCHINDUCTOR_FREEZING"] = "1" if backend == "inductor" else "0"
    import torch
    import torch._inductor.compile_fx
    import transformers

    import opweld.torch

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind, repository, _ = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(repository).eval()
    model.config.use_cache = False
    torch.set_grad_enabled(False)
    if backend == "opweld":
        os.environ["PATH"] = ""

    def load(path, threads):
        torch.set_num_threads(threads)
        forward = model if backend == "eager" else torch.compile(model, backend=backend)
        first = True

        def run(feed):
            nonlocal first
            output = forward(**{key: torch.from_numpy(array) for key, array in feed.items()})[0]
            if first and (left := opweld.torch.left_to_torch()):
                print(f"{name}: left to torch: {left}", flush=True)
            first = False
            return output.numpy()

        return run

    return load


BACKENDS = {f"torch-{name}": partial(with_torch, name) for name in ("opweld", "inductor", "eager")}
engines.ENGINES |= BACKENDS  # each engine's process imports this module too


def race(spec, threads, turns):
    name, arguments = parse_spec(spec)
    feed = MODELS[name][2](*arguments)
    with engines.runners(name, feed, threads) as start:
        ours, theirs, eager = sides = [start(backend, name=name) for backend in BACKENDS]
        engines.take_turns(sides, turns)
    ratio = theirs.latency / ours.latency
    cells = [spec, *(f"{side.latency * 1e3:.1f}" for side in sides), f"{ratio:.2f}x"]
    cells.append(f"{engines.relative_error(ours.output, eager.output):.0e}")
    cells += [f"{ours.first:.1f} / {theirs.first:.1f}", f"{theirs.first / ours.first:.1f}x"]
    return ratio, cells


if __name__ == "__main__":
    tabulate(race, MODELS, __doc__, HEADING, LEGEND)
