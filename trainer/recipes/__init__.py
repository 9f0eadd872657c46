"""Recipes: studies written as TOML."""
