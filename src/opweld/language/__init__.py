"""Text from a decoder that onnxruntime-genai's builder or optimum has exported."""
