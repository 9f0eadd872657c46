"""The functions behind the commands of `spadmap-train` and the names of `spadmap.train`, and their results."""
