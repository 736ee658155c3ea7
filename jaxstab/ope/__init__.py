"""Evaluating, comparing, learning and certifying policies on the user's log."""
