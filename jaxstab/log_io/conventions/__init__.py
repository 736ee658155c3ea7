"""Resolve how a log was written: each convention is stated, proved by the data, or ambiguous.

Start at `resolve.resolve_conventions`. *Conclusive* evidence is acted on, with a note. Weaker
evidence is recorded as an ambiguity, for which the log is refused. Each ambiguity names the option
that settles it either way.
"""
