"""Colour maps, legends, scale bars, true-colour images and QGIS styles."""
