"""The computations that keep a project's numbers right across a season. They know nothing of its directory."""
