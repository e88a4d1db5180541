"""Do real ONNX models run, in bounded memory?

    python -m benchmarks.onnx_models agree [NAME...]   # error against ONNX Runtime
    python -m benchmarks.onnx_models memory [NAME...]  # peak memory against ONNX Runtime

Beside the benchmark's models, these come from the older exporter or are of other families.
"""

import os
import resource
import subprocess
import sys
from functools import partial

import numpy as np

from benchmarks import models
from benchmarks.models import Model, export

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
SMOL_LAYERS, SMOL_KEY_HEADS, SMOL_HEAD_SIZE = 30, 3, 64


def tokens(*shape):
    return np.random.default_rng(shape).integers(5, 30000, shape)


def speech(length=5):
    features = np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32)
    return {"input_features": features, "decoder_input_ids": tokens(1, length)}


def translation(batch=2, length=19):
    mask = np.ones((batch, length), np.int64)
    mask[-1, -3:] = 0
    ids = {"input_ids": tokens(batch, length), "attention_mask": mask}
    return ids | {"decoder_input_ids": tokens(batch, length // 2)}


def chat(length=3, past=7):
    rng, shape = np.random.default_rng(0), (1, SMOL_KEY_HEADS, past, SMOL_HEAD_SIZE)
    cache = {f"past_{i}": rng.standard_normal(shape, np.float32) for i in range(2 * SMOL_LAYERS)}
    return {"input_ids": tokens(1, length)} | cache


def export_whisper(path):
    from transformers import WhisperForConditionalGeneration

    def call(model, features, ids):
        return model(input_features=features, decoder_input_ids=ids, use_cache=False).logits

    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    export(model, call, speech(), path, dynamic_shapes=((None, {1: "length"}),))


def export_t5(path):
    from transformers import T5ForConditionalGeneration

    def call(model, ids, mask, answer):
        return model(ids, attention_mask=mask, decoder_input_ids=answer, use_cache=False).logits

    model = T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    source, answer = {0: "batch", 1: "length"}, {0: "batch", 1: "answer"}
    axes = dict(zip(translation(), (source, source, answer), strict=True))
    export(model, call, translation(), path, dynamo=False, dynamic_axes=axes)


def export_legacy_gpt(path):
    """Without a mask, transformers calls an op that the older exporter lacks."""
    from transformers import AutoModelForCausalLM

    def call(model, ids):
        return model(ids, attention_mask=ids.new_ones(ids.shape), use_cache=False).logits

    model, axes = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), {1: "length"}
    export(model, call, models.prompt(), path, dynamo=False, dynamic_axes={"input_ids": axes})


def export_smollm(path):
    import torch
    from transformers import AutoModelForCausalLM

    name, free = "HuggingFaceTB/SmolLM2-135M-Instruct", torch.export.Dim.DYNAMIC
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    shapes = ({1: free}, *[{2: free}] * (2 * SMOL_LAYERS))
    export(model, models.step_with_cache, chat(), path, dynamic_shapes=(shapes,))


MODELS = models.MODELS | {
    model.name: model
    for model in (
        Model("bert-legacy", partial(models.export_bert, dynamo=False), models.sentences),
        Model("distilgpt2-legacy", export_legacy_gpt, partial(models.prompt, 41)),
        Model("whisper-tiny", export_whisper, partial(speech, 9)),
        Model("t5-small", export_t5, partial(translation, 3, 33)),
        Model("smollm2", export_smollm, partial(chat, 5, 20)),
    )
}


def session(engine, name):
    if engine == "opweld":
        from opweld.session import InferenceSession
    else:
        from onnxruntime import InferenceSession
    return InferenceSession(str(MODELS[name].path()))


def agree(*names):
    """The largest error, as a share of the largest value of its output."""
    for name in names or MODELS:
        feed, ours = MODELS[name].inputs(), session("opweld", name)
        pairs = zip(ours.run(None, feed), session("onnxruntime", name).run(None, feed), strict=True)
        error = max(np.abs(got - wanted).max() / np.abs(wanted).max() for got, wanted in pairs)
        entries = ours.program.explanation.entries
        attention = sum("attention" in k for entry in entries for k in entry.kernels)
        print(f"{name:20} {error:.1e}  {attention} attention kernels", flush=True)


def memory(*names):
    """Each engine loads the model and runs it once, in a process of its own."""
    for name in names or ["bert"]:
        MODELS[name].path()
        for engine in ("opweld", "onnxruntime"):
            subprocess.run([sys.executable, "-m", __spec__.name, "peak", engine, name], check=True)


def peak(engine, name):
    import psutil

    loaded = session(engine, name)
    loaded.run(None, MODELS[name].inputs())
    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6  # Linux counts KiB
    after = psutil.Process().memory_info().rss / 1e6
    print(f"{name:20} {engine:12} peak {most:.0f} MB, then {after:.0f} MB")


if __name__ == "__main__":
    commands = {command.__name__: command for command in (agree, memory, peak)}
    if not commands.keys() & sys.argv[1:2]:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
