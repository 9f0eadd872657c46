"""Computes a map from a scene and a model, with its summary, verdict and preview image."""
