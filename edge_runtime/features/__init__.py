"""Computation of model inputs from bands, for both table rows and image windows."""
