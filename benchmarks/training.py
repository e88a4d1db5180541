"""Race a training step through torch.compile: `python -m benchmarks.training [MODEL...]`.

A step is the forward pass, the backward pass and SGD's update, with dropout as the model has it.
"""

import os
from functools import partial

import numpy as np

from benchmarks import engines
from benchmarks.models import images, sentences
from benchmarks.tables import parse_spec, tabulate

BATCH = 8
HEADING = """\
| Model | opweld, ms | Inductor | Eager | Over eager | Over Inductor | Error of the gradients |
|---|--:|--:|--:|--:|--:|--:|"""
LEGEND = "\nSpeed-up and error are against eager."


def distilbert():
    from transformers import AutoModelForSequenceClassification as Classifier

    feed = sentences(BATCH)
    del feed["token_type_ids"]
    return Classifier.from_pretrained("distilbert/distilbert-base-uncased"), feed


def resnet18():
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    return ResNetForImageClassification(ResNetConfig(**sizes)), images(BATCH)


MODELS = {"distilbert": distilbert, "resnet18": resnet18}


def with_training(backend, name, grows=False):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(os.environ["OPWELD_CACHE_DIR"], backend)
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model, feed = MODELS[name]()
    model.config.problem_type = "single_label_classification"  # or the second step traces again
    batch = {
        key: torch.from_numpy(x) for key, x in (feed | {"labels": np.arange(BATCH) % 2}).items()
    }
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-4)

    def load(path, threads):
        torch.set_num_threads(threads)
        forward = model if backend == "eager" else torch.compile(model, backend=backend)

        def step(_):
            optimizer.zero_grad()
            torch.manual_seed(0)
            forward(**batch).loss.backward()
            optimizer.step()
            return next(model.parameters()).grad.numpy()

        return step

    return load


BACKENDS = {f"train-{x}": partial(with_training, x) for x in ("opweld", "inductor", "eager")}
engines.ENGINES |= BACKENDS  # each engine's process imports this module too


def race(spec, threads, turns):
    name, _ = parse_spec(spec)
    with engines.runners(name, {}, threads) as start:
        ours, theirs, eager = sides = [start(backend, name=name) for backend in BACKENDS]
        engines.take_turns(sides, turns)
    ratios = [side.latency / ours.latency for side in (eager, theirs)]
    cells = [spec, *(f"{side.latency * 1e3:.0f}" for side in sides), *(f"{x:.2f}x" for x in ratios)]
    return ratios[0], [*cells, f"{engines.relative_error(ours.output, eager.output):.0e}"]


if __name__ == "__main__":
    tabulate(race, MODELS, __doc__, HEADING, LEGEND)
