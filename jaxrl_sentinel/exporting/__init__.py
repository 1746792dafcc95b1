"""A trained policy as an ONNX model: its jaxpr is translated, and the result is checked in onnxruntime."""
