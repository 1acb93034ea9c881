"""Record what a script does without being told to: see docs/capture.md."""

from undeterred.tracking.capture._arguments import after_parsing, parsed_so_far
from undeterred.tracking.capture._start import IN_A_TRIAL, start
from undeterred.tracking.capture._switches import Switches, switches

__all__ = ["IN_A_TRIAL", "Switches", "after_parsing", "parsed_so_far", "start", "switches"]
