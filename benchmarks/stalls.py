"""Time the first calls of models under torch.compile: `python -m benchmarks.stalls [MODEL...]`.

Each model runs in a new process with an empty cache, and then in another with the cache that the
first has filled. opweld's share is the time spent in the backend's own functions. The rest is
torch's tracing and the run itself.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib import import_module

HEADING = """\
| Model | Shape | Cold, s | opweld's share | Warm cache, s | opweld's share |
|---|---|--:|--:|--:|--:|"""


def text_pipeline():
    from transformers import pipeline

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classify = pipeline("text-classification", name, device="cpu")
    short, long = "A fine film.", "The plot is thin, and the actors seem to know it."
    return classify.model, {
        "one text": lambda: classify(short),
        "a longer text": lambda: classify(long),
        "a padded batch": lambda: classify([short, long], batch_size=2),
    }


def detr():
    import torch
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    # The published checkpoint needs timm. This is the same network, with seeded weights.
    torch.manual_seed(0)
    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
    model = DetrForObjectDetection(config).eval()
    return model, {
        "480 x 640": lambda: model(torch.randn(1, 3, 480, 640)),
        "512 x 512": lambda: model(torch.randn(1, 3, 512, 512)),
    }


MODELS = {"pipeline": text_pipeline, "detr": detr}


def time_backend(clock):
    """A list that gets the seconds of each call of the functions in which the backend compiles."""
    backend, spent = import_module("opweld.frontends.torch.backend"), []

    def wrap(owner, name):
        function = getattr(owner, name)

        def timed(*args, **kwargs):
            start = clock()
            try:
                return function(*args, **kwargs)
            finally:
                spent.append(clock() - start)

        setattr(owner, name, timed)

    for name in ("decompositions", "keep_eager_strides", "_compile"):
        wrap(backend, name)
    wrap(backend.Segment, "_program")
    return spent


def measure(name, clock):
    """For each shape, the seconds of its first call, and opweld's share of them."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    (model, calls), spent, seconds = MODELS[name](), time_backend(clock), {}
    model.compile(backend="opweld")
    for shape, call in calls.items():
        spent.clear()
        start = clock()
        with torch.no_grad():
            call()
        seconds[shape] = clock() - start, sum(spent)
    return seconds


def in_new_process(name, cache, options):
    # torch remembers on disk which sizes have varied, and would then trace other graphs.
    with tempfile.TemporaryDirectory() as torchs_cache:
        folders = {"OPWELD_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": torchs_cache}
        command = [sys.executable, __file__, "--measure", name, *options]
        printed = subprocess.check_output(command, env=os.environ | folders, text=True)
    return json.loads(printed.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=" or ".join(MODELS))
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    parser.add_argument("--measure", choices=MODELS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.models) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()}; choose {' or '.join(MODELS)}")
    if given.measure:
        clock = time.process_time if given.cpu_time else time.perf_counter
        print(json.dumps(measure(given.measure, clock)))
        return
    print(HEADING)
    for name in given.models or MODELS:
        with tempfile.TemporaryDirectory() as cache:
            cold = in_new_process(name, cache, ["--cpu-time"] * given.cpu_time)
            warm = in_new_process(name, cache, ["--cpu-time"] * given.cpu_time)
        for shape in cold:
            cells = " | ".join(f"{seconds:.1f}" for seconds in (*cold[shape], *warm[shape]))
            print(f"| {name} | {shape} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
