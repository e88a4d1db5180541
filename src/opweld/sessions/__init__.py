"""What a session needs of ONNX Runtime's Python interface: its errors, options and values."""
