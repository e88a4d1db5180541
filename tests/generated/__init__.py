"""Random ONNX graphs with free sizes, run at many sizes and compared with ONNX Runtime.

One program serves every size, but it is planned for a guessed one. These graphs look for code
that is right only near the guess. `python -m tests.generated --help` describes long runs.
"""
