"""The version of dustgen."""

__version__ = "0.1.0"
