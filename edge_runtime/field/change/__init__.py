"""Compares maps of one field from different dates."""
