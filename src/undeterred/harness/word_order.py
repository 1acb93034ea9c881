"""Keep the numbering of words from a `set` true in a process with another hash seed.

An experiment fixes PYTHONHASHSEED, but a plain script or a notebook has one of its own. So a
checkpoint holds the order of the trial's lists and dictionaries of words, which is put back.
"""

import hashlib
import logging
import os
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from undeterred.errors import InvalidExperimentException
from undeterred.harness import fingerprint

logger = logging.getLogger("undeterred.harness")


def roots_of(trial: Any, **datasets: Any) -> dict[str, Any]:
    """The places to look in: the trial, its datasets, and the variables of its module."""
    variables = getattr(type(trial).__init__, "__globals__", {})
    own = {name: value for name, value in variables.items() if not name.startswith("__")}
    return {"trial": trial, **datasets, "module": SimpleNamespace(**own)}


def describe(roots: dict[str, Any]) -> dict[str, Any]:
    found = fingerprint.orderings(roots)
    return {
        "probe": _probe(),
        "seed": os.environ.get("PYTHONHASHSEED", ""),
        "words": {p: " ".join(map(_digest, fingerprint.words_of(v))) for p, v in found.items()},
    }


def hashes_differ(saved: Mapping[str, Any]) -> bool:
    return bool(saved["probe"] != _probe())


def put_back(roots: dict[str, Any], saved: Mapping[str, Any]) -> list[str]:
    """Give words the order that they had when `saved` described them. Return the paths changed."""
    if not hashes_differ(saved):
        return []
    changed = []
    for path, value in fingerprint.orderings(roots).items():
        now = fingerprint.words_of(value)
        by_digest = {_digest(word): word for word in now}
        then = [by_digest.get(digest) for digest in saved["words"].get(path, "").split()]
        if then == now or len(then) != len(now) or set(then) != set(now):
            continue
        if isinstance(value, tuple):
            raise refusal(f"The words in {path} are", saved)
        instead = dict(zip(now, then, strict=True))
        if isinstance(value, list):
            value[:] = then
        else:
            items = [(instead.get(k, k), instead.get(v, v)) for k, v in value.items()]
            value.clear()
            dict.update(value, items)
        changed.append(path)
    if changed:
        logger.warning(
            "The words in %s came in another order, as those of a set do in each process. "
            "They were put back in the checkpoint's order.",
            ", ".join(changed),
        )
    return changed


def refusal(subject: str, saved: Mapping[str, Any]) -> InvalidExperimentException:
    remedy = "Number them from sorted(...), and train again."
    if saved["seed"].isdecimal():
        remedy = f"Start Python with PYTHONHASHSEED={saved['seed']}."
    return InvalidExperimentException(
        f"{subject} numbered otherwise than when the checkpoint was saved, as happens when the "
        f"numbers come from a set. {remedy}"
    )


def _digest(word: str) -> str:
    """The words themselves are not saved, as one could be a credential."""
    return hashlib.blake2b(word.encode(errors="surrogatepass"), digest_size=6).hexdigest()


def _probe() -> int:
    return hash("undeterred")
