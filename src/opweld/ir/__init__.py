"""Hold a graph: how ops are defined, nodes and values, rebuilding and interpreting."""
