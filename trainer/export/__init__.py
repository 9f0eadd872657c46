"""Export of fitted estimators as verified ONNX graphs."""
