"""silero-vad listens to five minutes of a hum that comes and goes."""

import json

import torch
from silero_vad import load_silero_vad

time = torch.arange(300 * 16000, dtype=torch.float64) / 16000
phase = 2 * torch.pi * (140 * time + 3 * torch.sin(5 * time))
sound = sum(torch.sin(k * phase) / k for k in range(1, 9)) * torch.sin(2 * time).clamp(min=0) / 5
print(json.dumps(load_silero_vad(onnx=True).audio_forward(sound.float(), 16000)[0, ::20].tolist()))
