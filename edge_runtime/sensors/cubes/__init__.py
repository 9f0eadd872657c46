"""Reads and calibrates hyperspectral cubes."""
