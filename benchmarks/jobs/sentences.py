"""sentence-transformers embeds 256 sentences through its ONNX backend."""

import inspect
import json

from sentence_transformers import SentenceTransformer

options = {"file_name": "onnx/model.onnx"}
model = SentenceTransformer("Xenova/all-MiniLM-L6-v2", backend="onnx", model_kwargs=options)
texts = [f.__doc__ for f in vars(inspect).values() if inspect.isfunction(f) and f.__doc__]
sentences = [text.split(". ")[0] for text in (texts * 4)[:256]]
print(json.dumps(model.encode(sentences)[:, :8].tolist()))
