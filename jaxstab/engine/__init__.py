"""The engine: every fit is a `Run`, which `submit` hands to one of the back ends."""
