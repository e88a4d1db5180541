"""The weight formats, a file each. `weight_format.py` describes what one must provide."""
