"""The learners, and their predictions of held-out rows."""
