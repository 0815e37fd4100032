"""A graph's core and its stored values, feeds, and compiled functions."""
