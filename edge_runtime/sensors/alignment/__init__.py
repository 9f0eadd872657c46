"""Aligns a capture's bands, and resamples them to any grid."""
