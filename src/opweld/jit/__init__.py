"""Turn traced Python into machine code. No other package imports llvmlite.

One rule makes kernels readable: `for` unrolls while tracing, and `with` emits a real loop.
"""
