"""The offline trainer: sample tables to a validated ONNX model."""

NOT_INSTALLED = 'the trainer is not installed; install spadmap with its extra, as in pip install ".[train]"'
