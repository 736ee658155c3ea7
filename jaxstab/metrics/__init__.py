"""The built-in metrics. `registry.py` has an entry for each, and the other files the functions."""
