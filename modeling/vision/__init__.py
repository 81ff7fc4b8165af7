"""Vision towers: a file for each family, over transformers' own modules and processors."""
