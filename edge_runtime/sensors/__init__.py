"""Reads camera files, cubes and orthomosaics, and calibrates them to reflectance."""
