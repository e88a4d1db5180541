"""oneDNN Graph's model: ops on logical tensors, its JSON, and its partitions."""
