"""Rank sentences by how close their meaning is to a question's, with MiniLM.

Needs `pip install transformers`. The model (90 MB) is fetched once.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

import opweld

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUESTION = "How do I make bread rise?"
SENTENCES = [
    "The train to Lyon leaves at nine.",
    "Leave the dough somewhere warm so that the yeast can work.",
    "Cats sleep for most of the day.",
]


def embed(program, tokenizer, sentences):
    """One unit vector for each sentence: the mean of its tokens, leaving out the padding."""
    batch = tokenizer(sentences, padding=True, return_token_type_ids=True, return_tensors="np")
    tokens = program.run(batch)["last_hidden_state"]
    sums = (tokens * batch["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main():
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    program = opweld.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    (question,) = embed(program, tokenizer, [QUESTION])
    scores = embed(program, tokenizer, SENTENCES) @ question  # another shape, the same code
    print(QUESTION)
    for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
        print(f"{score:5.2f}  {sentence}")


if __name__ == "__main__":
    main()
