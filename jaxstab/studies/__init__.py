"""Studies: one seed of an experiment, as a pure function of a key."""
