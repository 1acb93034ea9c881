"""The command line. Commands import what they need as they run, so that start-up stays quick."""

from undeterred.cli.app import main

__all__ = ["main"]
