"""Converts a camera's signal to reflectance."""
