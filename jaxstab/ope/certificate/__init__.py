"""The twins of a fit to a log, for `certify_log`."""
