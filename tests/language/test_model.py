"""A small decoder as onnxruntime-genai's builder writes one, against ONNX Runtime."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from typer.testing import CliRunner

import opweld
from opweld import OpweldError
from opweld.cli.main import app
from opweld.language.decoder import Conversation
from opweld.language.folder import Folder
from opweld.language.sampling import Sampler
from opweld.language.text import Vocabulary, until
from tests.helpers import assert_close, normal

CONTEXT, END = 700, 256
GRAPH = """<ir_version: 9, opset_import: ["" : 18, "com.microsoft" : 1]>
g (int64[b,n] input_ids, int64[b,t] attention_mask, TYPE[b,2,p,16] past_k, TYPE[b,2,p,16] past_v)
    => (float[b,n,257] logits, TYPE[b,2,t,16] present_k, TYPE[b,2,t,16] present_v)
    <int64[1] axes = {1}, int64 one = {1}> {
    lengths = ReduceSum (attention_mask, axes)
    before = Sub (lengths, one)
    last = Cast <to = 6> (before)
    shape = Shape (attention_mask)
    width = Gather (shape, one)
    total = Cast <to = 6> (width)
    x = Gather (table, input_ids)
    q = MatMul (x, wq)
    k = MatMul (x, wk)
    v = MatMul (x, wv)
    mixed, present_k, present_v = com.microsoft.GroupQueryAttention
        <num_heads = 6, kv_num_heads = 2, do_rotary = 1 MORE>
        (q, k, v, past_k, past_v, last, total, cos, sin SCALES)
    logits = MatMul (mixed, head)
}"""
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}bot:"


def write_folder(folder, attributes="", scale=None):
    text = GRAPH.replace("TYPE", "float" if scale is None else "int8").replace("MORE", attributes)
    model = onnx.parser.parse_model(text.replace("SCALES", ',"","","",s,s' * (scale is not None)))
    angles, table = np.outer(np.arange(CONTEXT), 0.5 ** np.arange(8)), normal(257, 96)
    weights = {"wq": normal(96, 96) / 5, "wk": normal(96, 32) / 9, "wv": normal(96, 32, seed=1) / 9}
    weights |= {"table": table, "head": table.T, "cos": np.cos(angles), "sin": np.sin(angles)}
    for name, array in (weights | ({} if scale is None else {"s": scale})).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(array), name))
    onnx.save(model, folder / "model.onnx")
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model": {"context_length": CONTEXT, "eos_token_id": END}}
    (folder / "genai_config.json").write_text(json.dumps(config))
    settings = {"chat_template": TEMPLATE, "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(folder):
    return opweld.LanguageModel(folder)


def their_logits(folder, ids, dtype=np.float32):
    cache = np.zeros((1, 2, 0, 16), dtype)
    feed = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session.run(["logits"], feed | {"past_k": cache, "past_v": cache})[0][0]


INT8 = ', k_quant_type = "{0}", v_quant_type = "{0}", kv_cache_bit_width = 8'


@pytest.mark.parametrize(
    ("attributes", "scale"),
    [
        ("", None),
        (", local_window_size = 9", None),
        (INT8.format("PER_TENSOR"), np.array([1 / 32])),
        (INT8.format("PER_CHANNEL"), 2.0 ** -(np.arange(32).reshape(1, 2, 1, 16) % 2 + 4)),
    ],
)
def test_scores_are_those_of_one_long_run(tmp_path, attributes, scale):
    model = opweld.LanguageModel(write_folder(tmp_path, attributes, scale))
    ids = np.random.default_rng(0).integers(0, 256, 600).tolist()
    expected = their_logits(tmp_path, ids, np.float32 if scale is None else np.int8)
    conversation = Conversation(model._decoder)
    for length in (1, 2, 590, 591, 593, 600, 257, 258, 40, 40):
        # A key that lies halfway between two codes may round either way.
        tolerance = 1e-5 if scale is None else 2e-3
        assert_close(conversation.scores_after(ids[:length]), expected[length - 1], tolerance)
    assert "2 updated in place" in model.program.explain()
    assert "hoist_slices" in model.program.explain()


def test_greedy_tokens_and_their_reuse(folder, model, monkeypatch):
    ids = [5, 6, 7, *model.tokens([5, 6, 7], 20, stop_at_eos=False)]
    assert their_logits(folder, ids).argmax(-1)[2:-1].tolist() == ids[3:]
    fed, extend = [], Conversation.extend
    monkeypatch.setattr(Conversation, "extend", lambda self, x: fed.append(x) or extend(self, x))
    next(model.tokens([*ids, 9], stop_at_eos=False))
    assert fed == [[ids[-1], 9]]


@pytest.mark.parametrize(("weights", "error"), [("int8", 0.03), ("int4", 0.4)])
def test_quantised_scores_are_near_and_the_table_is_held_once(folder, weights, error):
    model = opweld.LanguageModel(folder, weights=weights, activations="int8")
    got, expected = Conversation(model._decoder).scores_after([3, 4]), their_logits(folder, [3, 4])
    assert 0 < np.linalg.norm(got - expected[1]) < error * np.linalg.norm(expected[1])
    sizes = [x.nbytes for x in model.program.inner.general.weights.values()]
    assert sum(size >= 257 * 96 for size in sizes) == 1


def test_sampling_is_repeatable_and_streams(model):
    options = {"temperature": 3.0, "top_k": 100, "top_p": 0.9, "max_new_tokens": 30}
    text = model.generate("héllo", seed=1, **options)
    assert text == "".join(model.stream("héllo", seed=1, **options))
    assert text != model.generate("héllo", seed=2, **options)
    stop = text[9:11]
    assert model.generate("héllo", seed=1, stop=stop, **options) == text[: text.index(stop)]


@pytest.mark.parametrize(
    ("top_k", "top_p", "shares"),
    [(None, None, [1, 4, 2, 3]), (2, None, [0, 4, 0, 3]), (None, 0.75, [0, 4, 2, 3])],
)
def test_tokens_are_drawn_by_their_probabilities(top_k, top_p, shares):
    sample, scores = Sampler(2.0, top_k, top_p, 0), 2 * np.log([1, 4, 2, 3])
    counts = np.bincount([sample(scores) for _ in range(2000)], minlength=4)
    np.testing.assert_allclose(counts / 2000, np.divide(shares, sum(shares)), rtol=0.15)


def test_pieces_are_whole_characters_and_hold_back_a_stop(model):
    vocabulary = model._vocabulary
    pieces = vocabulary.decode(vocabulary.encode("é"), vocabulary.encode("a日本"))
    assert list(until([], pieces)) == ["a", "日", "本"]
    assert list(until(["STOP"], ["aS", "Tb", "ST", "OPc", "d"])) == ["a", "STb"]


def test_a_message_stays_text(model):
    ids = model._vocabulary.encode([{"role": "user", "content": "a<end>{{ 1 }}"}])
    assert ids.count(END) == 1
    assert "".join(model._vocabulary.decode([], ids)) == "user:a<end>{{ 1 }}bot:"


def test_a_template_is_sandboxed(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(OpweldError, match="unsafe"):
        opweld.LanguageModel(tmp_path).generate([{"role": "user", "content": "a"}])


def test_generation_ends_with_the_context(model):
    assert len(list(model.tokens([1] * (CONTEXT - 2), stop_at_eos=False))) == 3
    with pytest.raises(OpweldError, match="701 tokens, but the context holds 700"):
        model.generate("a" * (CONTEXT + 1))


@pytest.mark.parametrize("name", ["model.onnx", "genai_config.json", "tokenizer.json"])
def test_a_missing_file_is_named(folder, tmp_path, name):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(name))
    with pytest.raises(OpweldError, match=f"has no {name}"):
        opweld.LanguageModel(tmp_path).generate("a")


@pytest.mark.parametrize(
    "arguments",
    [{"temperature": -1}, {"top_k": 0}, {"top_p": 2}, {"stop": [""]}, {"max_new_tokens": 1.5}],
)
def test_bad_settings_are_named(model, arguments):
    with pytest.raises(OpweldError, match=next(iter(arguments))):
        model.stream("a", **arguments)


def test_the_command_answers_and_chats(folder, model):
    def answer(*arguments, **options):
        words = ["generate", str(folder), "--max-new-tokens", "4", *arguments]
        return CliRunner().invoke(app, words, catch_exceptions=False, **options).output

    first = answer("hi")
    assert first.strip() and answer(input="hi\nmore\n").startswith(first)
    assert answer("hi", "--raw") != first


def test_a_partly_recurrent_cache_serves_a_second_prompt(tmp_path):
    text = """<ir_version: 9, opset_import: ["" : 18]>
    g (int64[1,n] input_ids, float[1,p,2] past_k, float[1,1,2] past_sum)
        => (float[1,n,2] logits, float[1,t,2] present_k, float[1,1,2] present_sum)
        <float[2,2] table = {0, 1, 1, 0}, int64[1] axes = {1}> {
        x = Gather (table, input_ids)
        present_k = Concat <axis = 1> (past_k, x)
        added = ReduceSum (x, axes)
        present_sum = Add (past_sum, added)
        logits = Add (x, present_sum)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text("{}")
    model = opweld.LanguageModel(tmp_path)
    assert list(model.tokens([0, 0, 0], 4)) == list(model.tokens([0, 0, 0], 4))


def test_a_null_setting_hides_no_other(tmp_path):
    (tmp_path / "model.onnx").touch()
    config = {"eos_token_id": [1, 2], "text_config": {"max_position_embeddings": 9}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": null, "context_length": 0}')
    assert (Folder(tmp_path).end_tokens, Folder(tmp_path).context_length) == ({1, 2}, 9)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("genai", {"model": "a"}, "model must be"),
        ("genai", {"model": {"decoder": [1]}}, "decoder must be"),
        ("genai", {"model": {"decoder": {"filename": 1}}}, "filename must be"),
        ("genai", {"model": {"eos_token_id": [[1]]}}, "eos_token_id must be"),
        ("tokenizer", {"chat_template": ["a", {}]}, "no chat template"),
        ("tokenizer", {"chat_template": {"a": 1}}, "chat_template must be"),
    ],
)
def test_malformed_settings_are_named(folder, tmp_path, name, settings, message):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / f"{name}_config.json").write_text(json.dumps(settings))
    with pytest.raises(OpweldError, match=message):
        found = Folder(tmp_path)
        assert found.end_tokens
        Vocabulary(found).encode([{"role": "user", "content": "a"}])


def test_a_template_may_mark_what_is_generated(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("a {%- generation %}b{% endgeneration -%} c")
    vocabulary = Vocabulary(Folder(tmp_path))
    assert vocabulary.encode([{"role": "user", "content": ""}]) == vocabulary.encode("abc")


def test_a_cache_that_may_roll_is_kept_whole(tmp_path):
    ids, window = list(range(30)), ", local_window_size = 9"
    expected = their_logits(write_folder(tmp_path, window), ids)
    model = opweld.LanguageModel(write_folder(tmp_path, f"{window}, sliding_window_cache = 1"))
    conversation = Conversation(model._decoder)
    for length in (20, 21, 30):
        assert_close(conversation.scores_after(ids[:length]), expected[length - 1])
    rolled = model.program.new_state({key: normal(1, 2, 9, 16) for key in ("past_k", "past_v")})
    with pytest.raises(OpweldError, match="dropped old positions"):
        model.program.run({"input_ids": [[1]], "attention_mask": [[1] * 30]}, state=rolled)
