"""Plots, trees, rows and blocks, and their statistics."""
