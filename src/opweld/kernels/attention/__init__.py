"""Flash attention. `flash.py` has the picture, and `plan.py` is where planning starts."""
