"""ONNX's branches and loops, in which shapes may differ, as the compiler's, in which they may not."""
