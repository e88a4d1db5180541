"""The generic kernel: a loop nest around any formula. `kernel.py` has the picture."""
