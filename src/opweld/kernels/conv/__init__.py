"""Convolution. `plan.py` chooses the algorithm: implicit GEMM, Winograd or depthwise."""
