"""The register-level micro-kernel that GEMM, convolution, attention and RNNs share."""
