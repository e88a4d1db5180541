"""Continue a text greedily, with DistilGPT2 and a KV cache: `python text_generation.py "Once"`.

Needs `pip install torch transformers onnxscript`. The model is exported once, into the current
folder. One program takes both the prompt and each later token, however long the cache grows.
"""

import sys
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import opweld

REPOSITORY = "distilbert/distilgpt2"


def export(path):
    """A model from (ids, *cache) to (logits, *longer cache)."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(REPOSITORY)

        def forward(self, input_ids, past):
            cache = DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.model(input_ids, past_key_values=cache).logits
            return logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))

    step, free = Step().eval(), torch.export.Dim.DYNAMIC
    config = step.model.config
    shape = (1, config.n_head, 5, config.n_embd // config.n_head)
    past = [torch.zeros(shape) for _ in range(2 * config.n_layer)]
    ids = torch.zeros(1, 3, dtype=torch.int64)
    torch.onnx.export(step, (ids, past), path, dynamic_shapes=({1: free}, [{2: free}] * len(past)))


def generate(program, prompt, count):
    """The `count` likeliest tokens after those of the prompt, one at a time."""
    _, *pasts = program.inputs.values()
    cache = [np.zeros((*past.shape[:2], 0, past.shape[3]), np.float32) for past in pasts]
    ids = prompt
    for _ in range(count):
        logits, *cache = program.run(
            dict(zip(program.inputs, [[ids], *cache], strict=True))
        ).values()
        ids = [int(logits[0, -1].argmax())]
        yield ids[0]


def main(text="The best way to learn a language is", model="distilgpt2.onnx"):
    if not Path(model).exists():
        export(model)
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    print(
        text + tokenizer.decode(list(generate(opweld.compile(model), tokenizer.encode(text), 20)))
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
