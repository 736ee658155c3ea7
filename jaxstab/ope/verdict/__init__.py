"""The interval around a value, and the checks that say whether to rely on it."""
