"""Theory beside measurement: bounds against sweeps, and the stable region."""
