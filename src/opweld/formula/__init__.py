"""Say how each element of a result is computed, once, for both NumPy and machine code."""
