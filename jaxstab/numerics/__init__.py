"""Keys, checks, records, statuses and checked solves, and speed optimizations, one to a file.

No optimization changes a result by more than rounding.
"""
