"""Running deep networks: devices, batching, Lightning, ONNX Runtime and model files."""
