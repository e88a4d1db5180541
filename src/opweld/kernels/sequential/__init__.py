"""Kernels whose steps must run in order: scatter, cumulative sums, RNNs, sorting and selection."""
