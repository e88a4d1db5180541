"""Transform a graph, one pass a file."""
