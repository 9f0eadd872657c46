"""Reads every vector input by one set of rules, and writes GeoJSON."""
