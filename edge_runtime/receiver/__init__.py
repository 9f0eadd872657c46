"""The receiving side: the subscriber and its field maps."""
