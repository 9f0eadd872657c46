"""Adaptation of a model to a new field with a few readings."""
