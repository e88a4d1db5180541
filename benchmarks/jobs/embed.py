"""fastembed embeds 256 sentences."""

import inspect
import json

from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

NAME = "Xenova/all-MiniLM-L6-v2"
TextEmbedding.add_custom_model(NAME, PoolingType.MEAN, True, ModelSource(hf=NAME), 384)
texts = [f.__doc__ for f in vars(inspect).values() if inspect.isfunction(f) and f.__doc__]
sentences = [text.split(". ")[0] for text in (texts * 4)[:256]]
print(json.dumps([row[:8].tolist() for row in TextEmbedding(NAME).embed(sentences, 32)]))
