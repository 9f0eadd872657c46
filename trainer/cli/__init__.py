"""The `spadmap-train` command."""
