"""A study: stages of candidates under one validation scheme."""
