"""Finds the inputs among the paths that a user gives, and opens each as a scene."""
