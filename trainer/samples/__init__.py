"""Sample tables: reading them, and making them from images and spectra."""
