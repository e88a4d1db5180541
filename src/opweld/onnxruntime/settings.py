"""What `install` was told. It applies to every session of the stand-in."""

from typing import Any

options: dict[str, Any] = {}  # of `opweld.compile`, and `fallback`
