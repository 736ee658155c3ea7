"""The release, read by the build and recorded in results."""

__version__ = "0.4.0"
