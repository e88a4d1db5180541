"""Generate with SmolLM2-135M, beside llama.cpp and onnxruntime-genai.

`python -m benchmarks.generation speed` times each engine in a process of its own, in turns, with a
cache that grows and greedy sampling. `... accuracy` measures the KL divergence from f32. Both need
`pip install llama-cpp-python`, which takes some minutes to build for this CPU.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pydoc_data.topics import topics

import numpy as np
import psutil

from benchmarks.applications import APPLICATIONS
from benchmarks.gguf_files import write_gguf
from benchmarks.models import FOLDER

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFILL, PASTS, STEPS, SCORED = 512, (64, 2048), 48, 1024
CONTEXT = 2304


@cache
def prose():
    """Python's reference manual on its data model, which every installation has."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(APPLICATIONS["smollm2"].path().with_name("tokenizer.json")))
    text = " ".join(" ".join(topics[name] for name in ("objects", "execmodel")).split())
    return tokenizer.encode(text).ids


def gguf_path(kind):
    if not (path := FOLDER / f"smollm2-{kind}.gguf").exists():
        write_gguf(REPOSITORY, kind, partial_file := path.with_suffix(".part"))
        partial_file.rename(path)
    return path


class Opweld:
    def __init__(self, name, threads, **options):
        self.path, self.options = APPLICATIONS[name].path(), dict(options, threads=threads)

    def start(self):
        import opweld

        self.model = opweld.LanguageModel(self.path.parent, **self.options)

    def tokens(self, ids):
        return self.model.tokens(ids, CONTEXT, stop_at_eos=False)

    def logits(self, ids):
        """And the bytes of its weights, less the tables of positions, which llama.cpp computes."""
        import opweld

        program = opweld.compile(self.path, **self.options)
        feed = APPLICATIONS["smollm2"].inputs(0)
        feed |= {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
        held = sum(array.nbytes for array in program.general.weights.values())
        return program.run(feed)["logits"][0], held - 2 * 8192 * 32 * 4


class LlamaCpp:
    def __init__(self, kind, threads, flash=True):
        self.path, self.threads, self.flash = gguf_path(kind), threads, flash

    def start(self):
        import llama_cpp as api

        self.api, self.quiet = api, api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self.quiet, None)
        api.llama_backend_init()
        model = api.llama_model_load_from_file(bytes(self.path), api.llama_model_default_params())
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = CONTEXT
        settings.n_threads = settings.n_threads_batch = self.threads
        settings.flash_attn_type = int(self.flash)
        self.context = api.llama_init_from_model(model, settings)
        self.size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self.batch = api.llama_batch_init(CONTEXT, 0, 1)

    def decode(self, ids, past, scored):
        api, batch = self.api, self.batch
        if not past:
            api.llama_memory_clear(api.llama_get_memory(self.context), False)
        batch.n_tokens = len(ids)
        for i, token in enumerate(ids):
            batch.token[i], batch.pos[i], batch.n_seq_id[i] = token, past + i, 1
            batch.seq_id[i][0], batch.logits[i] = 0, i >= len(ids) - scored
        assert api.llama_decode(self.context, batch) == 0
        return np.ctypeslib.as_array(api.llama_get_logits(self.context), (scored, self.size))

    def tokens(self, ids):
        past = 0
        while True:
            past, ids = past + len(ids), [int(self.decode(ids, past, 1).argmax())]
            yield ids[0]

    def logits(self, ids):
        self.start()
        return self.decode(ids, 0, len(ids)).copy(), self.path.stat().st_size


class GenAi:
    def __init__(self, threads):
        self.path, self.threads = APPLICATIONS["smollm2-int4"].path(), threads

    def start(self):
        import json

        import onnxruntime_genai as api

        options = {"session_options": {"intra_op_num_threads": self.threads}}
        config = api.Config(str(self.path.parent))
        config.overlay(json.dumps({"model": {"decoder": options}}))
        self.api, self.model = api, api.Model(config)

    def tokens(self, ids):
        settings = self.api.GeneratorParams(self.model)
        settings.set_search_options(max_length=CONTEXT, min_length=CONTEXT)
        generator = self.api.Generator(self.model, settings)
        generator.append_tokens(ids)
        while True:
            generator.generate_next_token()
            yield generator.get_next_tokens()[0]


ENGINES = {
    "opweld, the builder's int4 file": partial(Opweld, "smollm2-int4"),
    "llama.cpp Q4_0, flash attention": partial(LlamaCpp, "Q4_0"),
    "llama.cpp Q4_0": partial(LlamaCpp, "Q4_0", flash=False),
    "onnxruntime-genai int4": GenAi,
    "opweld, int8": partial(Opweld, "smollm2", weights="int8", activations="int8"),
    "llama.cpp Q8_0, flash attention": partial(LlamaCpp, "Q8_0"),
    "llama.cpp Q8_0": partial(LlamaCpp, "Q8_0", flash=False),
}
INT4 = partial(Opweld, "smollm2", weights="int4", activations="int8")
RACES = (list(ENGINES)[:4], list(ENGINES)[4:])


@cache
def started(name, threads):
    (engine := ENGINES[name](threads=threads)).start()
    next(engine.tokens(prose()[-PREFILL:]))
    return engine


def turn(name, threads, number):
    """Tokens a second. Each prompt begins differently, so that no engine reuses a cache."""
    engine, ids = started(name, threads), prose()
    start = time.perf_counter()
    next(engine.tokens([1000 + number, *ids[1:PREFILL]]))
    rates = [PREFILL / (time.perf_counter() - start)]
    for past in PASTS:
        next(tokens := engine.tokens(ids[:past]))
        start = time.perf_counter()
        for _ in range(STEPS):
            next(tokens)
        rates.append(STEPS / (time.perf_counter() - start))
        tokens.close()
    return rates


def speed(threads, turns):
    print(
        "| Engine | Prefill of 512, tokens/s | Decoding after 64 | After 2,048 |\n|---|--:|--:|--:|"
    )
    for names in RACES:
        pools = {x: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for x in names}
        workers = {x: psutil.Process(pool.submit(os.getpid).result()) for x, pool in pools.items()}
        rates = {name: [] for name in names}
        for number in range(turns):
            for name, pool in pools.items():
                workers[name].resume()
                rates[name].append(pool.submit(turn, name, threads, number).result())
                workers[name].suspend()  # or its threads might spin
        medians = np.array(
            [list(map(statistics.median, zip(*x, strict=True))) for x in rates.values()]
        )
        for name, row in zip(names, medians, strict=True):
            print(f"| {name} | {' | '.join(f'{rate:.0f}' for rate in row)} |")
            workers[name].resume()
            pools[name].shutdown()
        ratios = medians[0] / medians[1:].max(axis=0)
        print(f"| over the fastest peer | {' | '.join(f'{x:.2f}x' for x in ratios)} |", flush=True)


def accuracy(threads):
    def log_probabilities(make):
        logits, nbytes = make(threads=threads).logits(prose()[:SCORED])
        logits -= logits.max(-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True)), nbytes

    exact, _ = log_probabilities(partial(Opweld, "smollm2"))
    print("| Engine | MB | KL divergence from f32 |\n|---|--:|--:|")
    chosen = {x: make for x, make in ENGINES.items() if "flash" not in x and make is not GenAi}
    for name, make in {"opweld, int4": INT4, **chosen}.items():
        found, nbytes = log_probabilities(make)
        divergence = (np.exp(exact) * (exact - found)).sum(-1).mean()
        print(f"| {name} | {nbytes / 1e6:.1f} | {divergence:.4f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("speed", "accuracy"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    speed(args.threads, args.turns) if args.what == "speed" else accuracy(args.threads)
