"""Describe the exception that ends an attempt, as its user needs to see it."""

import math
import re
import time
import traceback
from pathlib import Path

from undeterred.errors import InvalidExperimentException, InvalidHP, RankLost, UndeterredError
from undeterred.journal.records import Ended, Outcome
from undeterred.system.disk import DiskFull, means_disk_full
from undeterred.system.masking import Masker

_PACKAGE = f"{Path(__file__).parent.parent}/"
_STANDARD_LIBRARY = ("<frozen ", f"{Path(traceback.__file__).parent}/")
# How gloo, NCCL and our own collectives say that the other end has gone.
LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|remote process exited|gloo.*Broken pipe|RankLost: "
)


def ending(error: BaseException | None, rank: int | None = None) -> Ended:
    """The record that ends an attempt with this error. Give `rank` only where there are several."""
    ended = _ending(error)
    if ended.error is not None:
        ended.error = Masker().text(ended.error)
    if rank is None or ended.outcome is not Outcome.FAILED:
        return ended
    return Ended(ended.time, ended.outcome, f"Rank {rank} failed.\n{ended.error}")


def _ending(error: BaseException | None) -> Ended:
    now = time.time()
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return Ended(now, Outcome.COMPLETED)
    if isinstance(error, KeyboardInterrupt):
        return Ended(now, Outcome.KILLED)
    if isinstance(error, InvalidHP):
        return Ended(now, Outcome.INVALID_HP, f"InvalidHP: {error}")
    if means_disk_full(error):
        text = str(error) if isinstance(error, DiskFull) else _explain(error)
        return Ended(now, Outcome.DISK_FULL, text)
    if _follows_from_a_lost_rank(error):
        return Ended(math.inf, Outcome.FAILED, f"{type(error).__name__}: {error}")
    refused = isinstance(error, InvalidExperimentException)
    return Ended(now, Outcome.REFUSED if refused else Outcome.FAILED, _explain(error))


def _follows_from_a_lost_rank(error: BaseException) -> bool:
    """Whether another rank's exit caused the error, which is then dated after all others."""
    is_lost_peer = isinstance(error, RuntimeError) and bool(LOST_PEER.search(str(error)))
    return is_lost_peer or isinstance(error, RankLost)


def _explain(error: BaseException) -> str:
    """The traceback from the first frame of the user's own, or our message if there is none."""
    frames = error.__traceback__
    while frames and _is_ours(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    if frames is None and isinstance(error, UndeterredError):
        return str(error)
    if frames is None and not isinstance(error, SyntaxError):
        frames = error.__traceback__
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return text.encode(errors="backslashreplace").decode()


def _is_ours(filename: str) -> bool:
    """This package, and the standard library through which it calls the user's code."""
    in_standard = filename.startswith(_STANDARD_LIBRARY) and "site-packages" not in filename
    return filename.startswith(_PACKAGE) or in_standard
