"""The loops that make a rule's updates. `choice.py` lists them, and all must match `scan.py`."""
