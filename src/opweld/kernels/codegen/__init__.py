"""Code generation: from a formula's expressions to vector code, inside loops that a plan states."""
