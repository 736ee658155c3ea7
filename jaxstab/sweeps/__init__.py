"""Running a study over a grid and seeds: chunks, devices, progress and saving."""
