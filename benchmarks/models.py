"""The benchmark's models: where each comes from, and the inputs it is timed on.

Files are fetched from huggingface.co or exported with torch, once, into the user's cache folder.
`python -m benchmarks.models NAME...` prepares them ahead of time.
"""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs

FOLDER = Path(os.environ.get("OPWELD_MODELS") or platformdirs.user_cache_path("opweld-models"))
GPT_LAYERS, GPT_HEADS, GPT_HEAD_SIZE = 6, 12, 64


class Growing(dict):
    """A token and then a cache, which each run makes longer."""


def images(batch=1):
    rng = np.random.default_rng(0)
    return {"pixel_values": rng.standard_normal((batch, 3, 224, 224), np.float32)}


def sentences(batch=1, length=128):
    """Token ids, of which the last eighth are padding."""
    mask = np.ones((batch, length), np.int64)
    mask[:, length - length // 8 :] = 0
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length)) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def prompt(length=64):
    return {"input_ids": np.random.default_rng(0).integers(0, 50000, (1, length))}


def next_token(past=63):
    rng = np.random.default_rng(0)
    shape = (1, GPT_HEADS, past, GPT_HEAD_SIZE)
    cache = {f"past_{i}": rng.standard_normal(shape, np.float32) for i in range(2 * GPT_LAYERS)}
    return Growing(prompt(1) | cache)


def download(repository, name, path):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, name), path)


def export(model, call, inputs, path, **options):
    """Write `call(model, *inputs)` as an ONNX file."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *args):
            return call(self.model, *args)

    args = tuple(map(torch.from_numpy, inputs.values()))
    torch.onnx.export(Wrapper().eval(), args, path, input_names=list(inputs), **options)


def export_classifier(repository, path, batch=1):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(repository)
    export(model, lambda m, x: m(x).logits, images(batch), path)


def export_mobilenet(path):
    import torch
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    model = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000)).train()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0  # one batch sets the statistics
    with torch.no_grad():
        model(torch.from_numpy(images(8)["pixel_values"]))
    export(model, lambda m, x: m(x).logits, images(), path)


def export_bert(path, **options):
    from transformers import AutoModel

    def call(model, ids, mask, types):
        return model(input_ids=ids, attention_mask=mask, token_type_ids=types).last_hidden_state

    model = AutoModel.from_pretrained("google-bert/bert-base-uncased")
    export(model, call, sentences(), path, **options)


def export_gpt(path, **options):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    export(model, lambda m, ids: m(ids, use_cache=False).logits, prompt(), path, **options)


def step_with_cache(model, ids, *past):
    """A language model's logits, and its keys and values with the new tokens added."""
    from transformers import DynamicCache

    cache = DynamicCache()
    for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
        cache.update(keys, values, layer)
    result = model(ids, past_key_values=cache, use_cache=True)
    grown = [t for layer in result.past_key_values.layers for t in (layer.keys, layer.values)]
    return result.logits, *grown


def export_gpt_decode(path):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    shapes = (None, *[{2: torch.export.Dim.DYNAMIC}] * (2 * GPT_LAYERS))
    export(model, step_with_cache, next_token(), path, dynamic_shapes=(shapes,))


def quantize_resnet(path):
    from onnxruntime import quantization as q

    class Calibration(q.CalibrationDataReader):
        batches = iter({"pixel_values": image[None]} for image in images(8)["pixel_values"])

        def get_next(self):
            return next(self.batches, None)

    q.quantize_static(
        MODELS["resnet50"].path(),
        path,
        Calibration(),
        quant_format=q.QuantFormat.QDQ,
        activation_type=q.QuantType.QUInt8,
        weight_type=q.QuantType.QInt8,
        per_channel=True,
    )


@dataclass(frozen=True)
class Model:
    name: str
    make: Callable[[Path], None]
    inputs: Callable[..., dict[str, np.ndarray]]
    peers: tuple[str, ...] = ("onnxruntime", "openvino")  # those that can load it

    def path(self):
        """The model's file, made first if need be."""
        folder = FOLDER / self.name
        if not folder.exists():
            unfinished = folder.with_suffix(".partial")
            unfinished.mkdir(parents=True, exist_ok=True)
            self.make(unfinished / "model.onnx")
            unfinished.rename(folder)
        return folder / "model.onnx"


MINILM, RESNET = "Xenova/all-MiniLM-L6-v2", "microsoft/resnet-50"
MODELS = {
    model.name: model
    for model in (
        Model("resnet50", partial(export_classifier, RESNET), images),
        Model("minilm", partial(download, MINILM, "onnx/model.onnx"), sentences),
        Model("mobilenetv2", export_mobilenet, images),
        Model("bert", export_bert, sentences),
        Model("vit", partial(export_classifier, "google/vit-base-patch16-224"), images),
        Model("distilgpt2", export_gpt, prompt),
        Model("distilgpt2-decode", export_gpt_decode, next_token),
        Model("resnet50-int8", quantize_resnet, images),
        Model("minilm-int8", partial(download, MINILM, "onnx/model_quantized.onnx"), sentences),
        Model("resnet50-batch8", partial(export_classifier, RESNET, batch=8), partial(images, 8)),
    )
}

if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        print(MODELS[name].path())
