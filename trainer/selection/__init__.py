"""Band and feature selectors, as scikit-learn transformers."""
