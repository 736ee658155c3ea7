"""What `evaluate`, `compare_policies` and `improve` return, and their reports."""
