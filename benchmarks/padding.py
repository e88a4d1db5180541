"""Race `skip_padding=True` on padded batches of real sentences: `python -m benchmarks.padding`.

`minilm:32,256` is 32 sentences padded to 256 tokens. With 0 they are padded to the longest.
"""

import re
from pydoc_data.topics import topics

import numpy as np

from benchmarks.engines import relative_error, runners, take_turns
from benchmarks.models import MINILM, MODELS
from benchmarks.tables import parse_spec, tabulate

SPECS = ("minilm:32,0", "minilm:8,0", "minilm:32,256", "minilm-int8:32,0")
HEADING = """\
| Model | Real tokens | Skipping, ms | Not | ONNX Runtime | Speed-up | Over its share | Error |
|---|--:|--:|--:|--:|--:|--:|--:|"""
LEGEND = """
Speed-up and error are against ONNX Runtime, and the error is over the real tokens. "Over its share"
compares with ONNX Runtime's time times the share of real tokens."""


def real_sentences(count, length):
    """Drawn from the prose of Python's reference manual."""
    from tokenizers import Tokenizer

    prose = " ".join(" ".join(topics.values()).split())
    sentences = re.findall(r"(?<=\. )[A-Z][a-z][\w ,'()-]+\.(?= )", prose)
    tokenizer = Tokenizer.from_pretrained(MINILM)
    tokenizer.enable_padding(length=length or None)
    rows = tokenizer.encode_batch(np.random.default_rng(0).choice(sentences, count).tolist())
    ids, mask = (np.array([getattr(row, x) for row in rows]) for x in ("ids", "attention_mask"))
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def race(spec, threads, turns):
    name, sizes = parse_spec(spec)
    feed = real_sentences(*sizes)
    with runners(MODELS[name].path(), feed, threads) as start:
        sides = start("opweld", skip_padding=True), start("opweld"), start("onnxruntime")
        take_turns(sides, turns)
    real, ratio = feed["attention_mask"] == 1, sides[2].latency / sides[0].latency
    error = relative_error(sides[0].output[real], sides[2].output[real])
    times = [f"{side.latency * 1e3:.1f}" for side in sides]
    gains = f"{ratio:.2f}x", f"{ratio * real.mean():.2f}x"
    return ratio, [spec, f"{real.mean():.0%}", *times, *gains, f"{error:.0e}"]


if __name__ == "__main__":
    tabulate(race, SPECS, __doc__, HEADING, LEGEND, others=MODELS)
