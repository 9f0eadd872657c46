"""Reading and writing text, tables, vector files, rasters and databases."""
