"""piper speaks five sentences, with its noise turned off."""

import json

from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TEXT = """A compiler turns a model into machine code. It fuses what it can. The rest runs one op
at a time. Nothing here was edited to make that work. The package thinks that nothing has changed.
"""

files = [hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, VOICE + ".json")]
chunks = PiperVoice.load(*files).synthesize(TEXT, SynthesisConfig(noise_scale=0, noise_w_scale=0))
print(json.dumps([chunk.audio_float_array[::500].tolist() for chunk in chunks]))
