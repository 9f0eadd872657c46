"""Reads tables as users save them, and writes CSV."""
