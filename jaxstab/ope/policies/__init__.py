"""Policies on a log: decoding the user's, and learning one."""
