"""Find subgraphs. This package knows no concrete op."""
