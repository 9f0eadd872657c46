"""Selects the locations at which to take meter readings."""
