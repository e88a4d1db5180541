"""The domain `ai.onnx.ml`. Its standard leaves much open, so results are ONNX Runtime's."""

from opweld.frontends.onnx.converters.ml import encoders, features, linear, svm, trees

__all__ = ["encoders", "features", "linear", "svm", "trees"]
