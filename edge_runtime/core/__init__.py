"""Scenes, bands, windows and errors: the types that every other layer depends on."""
