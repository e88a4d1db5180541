"""Compile a partition for given ports, and execute it on the caller's buffers."""
