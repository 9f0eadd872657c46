"""Ways to compute a model's graph, behind one interface."""
