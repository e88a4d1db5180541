"""Say what a picture shows, with ResNet-50: `python image_classification.py photo.jpg`.

Needs `pip install torch transformers onnxscript pillow`. The model is exported once, into the
current folder.
"""

import sys
from pathlib import Path

import numpy as np
from transformers import AutoConfig

import opweld

REPOSITORY = "microsoft/resnet-50"
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def export(path):
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(REPOSITORY).eval()
    torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), path, input_names=["pixel_values"])


def pixels(image):
    """From 224 x 224 x 3 bytes to a batch of one, channels first."""
    return ((np.asarray(image, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


def classify(program, image):
    """The three likeliest labels, each with its probability."""
    ((logits,),) = program.run({"pixel_values": pixels(image)}).values()
    odds, labels = np.exp(logits - logits.max()), AutoConfig.from_pretrained(REPOSITORY).id2label
    return {labels[label]: odds[label] / odds.sum() for label in np.argsort(-logits)[:3]}


def main(picture, model="resnet50.onnx"):
    from PIL import Image

    if not Path(model).exists():
        export(model)
    image = Image.open(picture).convert("RGB").resize((224, 224))
    for label, probability in classify(opweld.compile(model), image).items():
        print(f"{probability:4.0%}  {label}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
