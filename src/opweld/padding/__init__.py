"""Skip the padding of a batch of sequences. `skip.py` has the picture."""
