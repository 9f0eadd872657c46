"""Field spectrometer files to reflectance."""
