"""Adjusts the geometry and radiometry of overlapping captures, and combines them into one scene."""
