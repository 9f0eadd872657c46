"""Camera drivers: one module for each manufacturer, and their registry."""
