"""Record what a script does without being told to: see docs/capture.md."""

from undeterred.tracking.capture._start import IN_A_TRIAL, start
from undeterred.tracking.capture._switches import Switches, switches

__all__ = ["IN_A_TRIAL", "Switches", "start", "switches"]
