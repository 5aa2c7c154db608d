"""ONNX Runtime's names, around a `Model`. A stored model needs these, so none imports `onnx`."""
