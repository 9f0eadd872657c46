"""Detects a crop's blocks, rows and crowns from its plant cover."""
