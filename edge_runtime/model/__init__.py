"""The model file, its card, and inference."""
