"""The features of a log, and the algorithms that are fitted to them."""
