"""Control flow and computed sizes: programs that are more than one graph."""
