"""Export of a user's fitted scikit-learn pipeline as a model with a card."""
