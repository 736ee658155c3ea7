"""Rows of data, their actions and observations, and linear features."""
