"""Learning rules and solvers, each written for one dataset and safe under `jit` and `vmap`."""
