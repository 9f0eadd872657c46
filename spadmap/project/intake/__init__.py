"""Recognises the inputs of `project add`, and stores them in the project."""
