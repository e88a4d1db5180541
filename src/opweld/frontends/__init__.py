"""Turn what users bring into graphs."""
