"""The examples, and published models. Each is fetched or exported once, and skipped if offline."""

import wave

import numpy as np
import pytest

import opweld
from benchmarks.models import Model, sentences
from examples import image_classification, sentence_embeddings, text_generation, text_to_speech
from opweld.jit import cache
from tests.frontends.onnx.writing import agree


def fetched(repository, name="config.json"):
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, name)
    except OSError as error:
        pytest.skip(f"{repository} cannot be fetched: {error}")


def exported(example):
    fetched(example.REPOSITORY)
    return Model(example.__name__.replace(".", "-"), example.export, dict).path()


def test_minilm_at_any_shape_without_new_code():
    path = fetched(sentence_embeddings.REPOSITORY, "onnx/model.onnx")
    feeds = [sentences(*shape) for shape in [(1, 1), (1, 9), (3, 37), (2, 128)]]
    feeds[2]["attention_mask"][1, 4:] = 0
    program = agree(path, *feeds, tolerance=1e-4)
    made = cache.statistics.total()
    for shape in [(5, 2), (1, 65), (2, 17)]:
        assert program.run(sentences(*shape))["last_hidden_state"].shape == (*shape, 384)
    assert cache.statistics.total() == made
    with pytest.raises(opweld.OpweldError, match=r"shape \[1, 513\].*that works is \[1, 512\]"):
        program.run(sentences(1, 513))
    with pytest.raises(opweld.OpweldError, match=r"input 'input_ids'.*out of range"):
        program.run(sentences(1, 2) | {"input_ids": [[101, 30522]]})


def test_sentence_embeddings(capsys):
    fetched(sentence_embeddings.REPOSITORY, "onnx/model.onnx")
    sentence_embeddings.main()
    _, best, second, _ = capsys.readouterr().out.splitlines()
    assert "dough" in best and float(best[:5]) > float(second[:5]) + 0.2


def test_image_classification_yields_the_labels_of_transformers():
    import torch
    from transformers import AutoModelForImageClassification

    stripes = np.indices((224, 224, 3)).sum(0) // 12 % 2 * 255
    ours = image_classification.classify(opweld.compile(exported(image_classification)), stripes)
    model = AutoModelForImageClassification.from_pretrained(image_classification.REPOSITORY)
    best = model(torch.tensor(image_classification.pixels(stripes))).logits[0].softmax(0).topk(3)
    assert list(ours) == [model.config.id2label[label] for label in best.indices.tolist()]
    assert list(ours.values()) == pytest.approx(best.values.tolist(), rel=1e-3)


def test_text_generation_yields_the_tokens_of_transformers():
    import torch
    from transformers import AutoModelForCausalLM

    program, prompt = opweld.compile(exported(text_generation)), [464, 1266, 835, 284, 2193]
    made = cache.statistics.total()
    ours = list(text_generation.generate(program, prompt, 12))
    assert cache.statistics.total() == made
    model = AutoModelForCausalLM.from_pretrained(text_generation.REPOSITORY)
    theirs = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
    assert prompt + ours == theirs[0].tolist()


def test_text_to_speech_writes_a_voice_of_the_right_length(tmp_path):
    fetched(text_to_speech.REPOSITORY, text_to_speech.VOICE)
    text_to_speech.speak("həlˈəʊ wˈɜːld.", tmp_path / "speech.wav")  # noqa: RUF001
    with wave.open(str(tmp_path / "speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
        assert 0.4 < len(samples) / file.getframerate() < 2
    spectrum = np.abs(np.fft.rfft(samples)) ** 2
    assert samples.std() > 0.02 and spectrum[: len(spectrum) // 4].sum() > 0.8 * spectrum.sum()
