"""Runs private copies of models on ONNX Runtime, as they are written or as an FP16 engine would."""
