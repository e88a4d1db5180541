"""Speak a sentence into a WAV file, with a Piper voice: `python text_to_speech.py "Hello there."`.

Needs `pip install huggingface_hub`, and the program espeak-ng, which spells text as phonemes.
"""

import json
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import opweld

REPOSITORY = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def phonemes_of(text):
    command = ["espeak-ng", "-q", "--ipa", "-v", "en", "--stdin"]
    spelled = subprocess.run(command, input=text, capture_output=True, text=True, check=True)
    return ", ".join(spelled.stdout.strip().splitlines()) + "."


def speak(phonemes, path):
    config = json.loads(Path(hf_hub_download(REPOSITORY, VOICE + ".json")).read_bytes())
    table, style = config["phoneme_id_map"], config["inference"]
    known = [phoneme for phoneme in f"^{phonemes}" if phoneme in table]
    ids = [number for symbol in "_".join([*known, "$"]) for number in table[symbol]]
    scales = np.float32([style["noise_scale"], style["length_scale"], style["noise_w"]])

    # The model decides how long each phoneme lasts, and so how long its result is.
    program = opweld.compile(hf_hub_download(REPOSITORY, VOICE), seed=0)
    (samples,) = program.run(
        {"input": [ids], "input_lengths": [len(ids)], "scales": scales}
    ).values()

    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, config["audio"]["sample_rate"], 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())


def main(text="A compiler wrote the code that speaks this sentence.", path="speech.wav"):
    speak(phonemes_of(text), path)
    print(f"wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
