"""Record what a script does without being told to: see docs/guide/capture.md."""

from undeterred.tracking.capture.arguments import after_parsing, parsed_so_far
from undeterred.tracking.capture.options import Switches, switches
from undeterred.tracking.capture.starting import IN_A_TRIAL, start

__all__ = ["IN_A_TRIAL", "Switches", "after_parsing", "parsed_so_far", "start", "switches"]
