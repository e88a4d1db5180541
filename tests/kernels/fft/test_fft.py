import numpy as np
import pytest

import opweld
from tests.frontends.onnx.writing import agree, one_node
from tests.helpers import assert_close, normal


def spectrum(x, length, inverse, onesided):
    signal = x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]
    if inverse and onesided:
        return np.fft.irfft(signal, length)[..., None].astype(x.dtype)
    whole = (np.fft.ifft if inverse else np.fft.fft)(signal, length)
    bins = whole[..., : length // 2 + 1] if onesided else whole
    return np.stack([bins.real, bins.imag], -1).astype(x.dtype)


KINDS = [(1, 0, 0), (2, 0, 0), (2, 1, 0), (1, 0, 1), (2, 1, 1)]  # parts, inverse, onesided


@pytest.mark.parametrize(
    ("rows", "length", "kind"),
    [
        (rows, n, KINDS[at % 5])
        for at, (rows, n) in enumerate(
            [
                (1, 1),
                (3, 20),
                (2, 65),
                (37, 400),
                (1, 512),
                (19, 143),
                (1, 97),
                (21, 202),
                (2, 4096),
                (1, 10007),
                (1, 44100),
            ]
        )
    ],
    ids=str,
)
def test_fixed_lengths(rows, length, kind):
    parts, inverse, onesided = kind
    x = normal(rows, max(length - 3, 1), parts)
    inputs = {"x": x, "n": np.array(length)}
    source, feed = one_node("DFT", inputs, opset=20, fixed="n", inverse=inverse, onesided=onesided)
    got = opweld.compile(source).run(feed)["y"]
    assert_close(got, spectrum(x, length, inverse, onesided), 1e-5)


@pytest.mark.parametrize("kind", [KINDS[2], KINDS[3]], ids=str)
def test_one_program_serves_every_length(kind, monkeypatch):
    monkeypatch.setenv("OPWELD_CHECK_BOUNDS", "1")
    parts, inverse, onesided = kind
    free = {"x": ["b", "n", parts]}
    inputs = {"x": normal(1, 4, parts)}
    source, _ = one_node("DFT", inputs, opset=20, free=free, inverse=inverse, onesided=onesided)
    program = opweld.compile(source)
    program.freeze()
    for rows, length in [
        (1, 1),
        (2, 2),
        (3, 11),
        (0, 8),
        (17, 60),
        (1, 1024),
        (2, 1031),
        (1, 4800),
    ]:
        x = normal(rows, length, parts)
        assert_close(program.run({"x": x})["y"], spectrum(x, length, inverse, onesided), 1e-5)


def test_f64():
    x = normal(3, 101, 2).astype(np.float64)
    source, feed = one_node("DFT", {"x": x}, opset=20)
    assert np.abs(opweld.compile(source).run(feed)["y"] - spectrum(x, 101, 0, 0)).max() < 1e-12


@pytest.mark.parametrize("frame", [20, 512])
def test_short_time_transforms_of_any_signal_length(frame):
    inputs = {"x": normal(1, 600, 1), "s": np.array(frame // 4), "w": np.hanning(frame).astype("f")}
    source, _ = one_node("STFT", inputs, fixed="sw", free={"x": ["b", "n", 1]})
    feeds = ({"x": normal(*shape, 1)} for shape in [(1, 512), (2, 777), (1, 5000)])
    agree(source, *feeds, frozen=True)
