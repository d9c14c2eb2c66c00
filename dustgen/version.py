"""The version of dustgen."""

__version__ = "0.2.0"
