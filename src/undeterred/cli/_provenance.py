"""Verbs of `undeterred trial`."""

import typer

app = typer.Typer()
