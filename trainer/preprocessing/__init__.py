"""The runtime's features as scikit-learn transformers."""
