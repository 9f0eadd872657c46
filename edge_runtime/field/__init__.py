"""What is done with a finished map."""
