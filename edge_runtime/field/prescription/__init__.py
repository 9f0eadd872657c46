"""Computes variable-rate prescriptions, and writes them for a terminal."""
