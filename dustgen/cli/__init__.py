"""The command line."""

from dustgen.cli.app import main

__all__ = ["main"]
