"""Compare greedy tokens in f32 with transformers': `python -m benchmarks.greedy_tokens`.

By default on SmolLM2 and on small seeded models of other families, all from onnxruntime-genai's
builder. Arguments such as `openai-community/gpt2=FOLDER` name other exports instead.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import opweld
from benchmarks.applications import APPLICATIONS
from benchmarks.generation import REPOSITORY, prose

PROMPT, NEW = 40, 60
SMALL = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 49152,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
}
FAMILIES = {"gemma2": {"sliding_window": 16, "query_pre_attn_scalar": 32}, "qwen2": {}, "qwen3": {}}


def seeded(family, folder):
    source, exported = folder / family, folder / f"{family}-onnx"
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL, **FAMILIES[family])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(source)
    transformers.AutoTokenizer.from_pretrained(REPOSITORY).save_pretrained(source)
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    command = [*builder, "-e", "cpu", "-p", "fp32", "-c", folder / "cache"]
    options = ["-i", source, "-o", exported, "--extra_options", "hf_token=false"]
    subprocess.run([*command, *options], check=True, capture_output=True)
    return source, exported


def agrees(source, exported):
    reference = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    reference.generation_config.eos_token_id, ids = None, prose()[:PROMPT]
    theirs = reference.generate(torch.tensor([ids]), max_new_tokens=NEW, do_sample=False)
    model = opweld.LanguageModel(exported)
    is_same = list(model.tokens(ids, NEW, stop_at_eos=False)) == theirs[0, PROMPT:].tolist()
    how = model.program.explain().splitlines()[-1][:40]
    print(
        f"{Path(source).name}: {NEW} tokens {'agree' if is_same else 'DIFFER'}; {how}", flush=True
    )
    return is_same


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        pairs = [argument.split("=", 1) for argument in sys.argv[1:]] or [
            (REPOSITORY, APPLICATIONS["smollm2"].path().parent),
            *(seeded(family, Path(scratch)) for family in FAMILIES),
        ]
        sys.exit([agrees(*pair) for pair in pairs].count(False))
