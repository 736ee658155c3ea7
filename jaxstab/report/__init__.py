"""Summaries and figures, made from result datasets alone."""
