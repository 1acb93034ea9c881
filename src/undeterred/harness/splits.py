"""Check that a trial holds out the samples that its checkpoint and its other ranks hold out."""

import itertools
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from undeterred.errors import InvalidExperimentException
from undeterred.harness import fingerprint, load_data, pinning, word_order
from undeterred.harness.context import state_of
from undeterred.harness.pins import LARGEST_TYPED_SEED, SPLITTER, derive
from undeterred.harness.trainer import Trainer
from undeterred.journal.records import FINGERPRINT_SPLIT, Split, Splits
from undeterred.storage import private_files
from undeterred.storage.code_copies import CODE_FOLDER
from undeterred.system.masking import MASK
from undeterred.tracking.macros import constants
from undeterred.tracking.values import plain

logger = logging.getLogger("undeterred.harness")

SEED_THE_SPLIT = (
    "Give the split a fixed seed, such as random_state=0 or "
    "generator=torch.Generator().manual_seed(0)."
)
_FEWEST_ENTROPY_DRAWS = 16
# Names of settings that choose the split, of those that may, and of those that have no say in it.
_CHOOSES_SPLIT = re.compile(r"fold|split|stratif|holdout", re.IGNORECASE)
_CHOOSES_DATA = re.compile(rf"{_CHOOSES_SPLIT.pattern}|seed|data", re.IGNORECASE)
_MAY_PLACE_A_WINDOW = re.compile(r"(?<![a-z])(val|test|cv|held|train)", re.IGNORECASE)
_CHOOSES_LENGTH = re.compile(r"resum|checkpoint|ckpt|epochs|max_steps", re.IGNORECASE)
_SHUFFLES = frozenset({SPLITTER, "randperm", "permutation", "shuffle", "sample", "choice"})
# A sample of the training rows this large meets some of the probes, if they have moved there.
_FEWEST_ROWS_SEARCHED, _SHARE_SEARCHED, _MOST_ROWS_SEARCHED = 8192, 1 / 8, 200_000
_fits = itertools.count(1)


class Data(NamedTuple):
    """A dataset, and the rows of it that a sampler selects, if it selects some."""

    dataset: Any
    rows: Sequence[int] | None = None


class SplitCheck:
    """Compares a trial's data split with its checkpoint's, its search's and its other ranks'.

    Make one on every rank as soon as the data is built, which ends the pinning of draws.

    `changed` has the new values of the settings that differ from the checkpoint's. A trial of a
    search that has no checkpoint is held to the search's first trial, and it has the searched ones.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._pins = pinning.end()
        self._trainer = trainer
        self._ranks = trainer.context.distributed
        self._state = state = state_of(trainer.context)
        self._spec = spec = state.attempt.spec
        path = state.load_path
        stored = (load_data.read(path) if path else None) or {}
        self._saved: Mapping[str, Any] = stored.get(load_data.FINGERPRINT_KEY, {})
        self._settings = now = _settings(state.hparams, state.config)
        then = _settings(stored.get("hparams"), stored.get("experiment_config"))
        self._pinned = self._pins.functions if self._pins else set()
        has_other_seed = self._saved.get("split_seed") != spec.split_seed
        self._is_redrawn = bool(path and self._pinned and has_other_seed)
        # A script's checkpoint may have had no hyperparameters, which changes none of them.
        keys: Iterable[str] = (
            then.keys() & now.keys() if self._is_redrawn or not stored else then | now
        )
        if state.is_resuming and spec.managed and not spec.is_continued:
            keys = ()  # Only the trial's own code can have changed its hyperparameters.
        keys = [key for key in keys if MASK not in repr(then.get(key))]  # A secret is not stored.
        self.changed = {
            key: now.get(key) for key in keys if repr(now.get(key)) != repr(then.get(key))
        }
        self.is_searched = spec.managed and not path and spec.config["searcher"]["name"] != "single"
        if self.is_searched:
            fixed = tuple(f".{name}." for name in constants(spec.config["hyperparameters"]))
            every = _flat(spec.hparams, "").items()
            self.changed = {key: value for key, value in every if not f"{key}.".startswith(fixed)}
        self._first: dict[str, Any] = {}
        self._chosen = self._pins.chosen if self._pins else set()
        typed = {seed for seed in self._chosen if abs(seed) <= LARGEST_TYPED_SEED}
        self._seeds = {
            "typed": derive(sorted(typed)),
            "large": derive(sorted(self._chosen - typed)),
        }
        self._fit = f"fit {next(_fits)}"

    @property
    def settings_digest(self) -> str:
        return str(derive(sorted(self._settings.items())))

    @property
    def _draws_from_system(self) -> bool:
        """Whether the trial has drawn enough from the operating system to have split by it."""
        return self._pins is not None and self._pins.entropy_draws >= _FEWEST_ENTROPY_DRAWS

    def share(self, splits: dict[str, Split], training: Data, validation: Data) -> dict[str, Split]:
        """Offer these splits to the search, and return those of its first trial to have done so."""
        link = self._state.attempt.link
        own = splits | self._as_split(_HeldOut(training, validation).describe())
        link.append(Splits(own, automatic=True, unless_shared=True))
        shared = own | link.automatic_splits(self._spec.trial_id)  # A revoked attempt stores none.
        self._first = json.loads(shared[FINGERPRINT_SPLIT].derived["json"])
        return {name: shared[name] for name in splits}

    def _as_split(self, described: dict[str, Any]) -> dict[str, Split]:
        text = json.dumps({"validation": described, "seeds": self._seeds})
        return {FINGERPRINT_SPLIT: Split([], self._fit, derived={"json": text})}

    def _has_other_seeds(self, size: str) -> bool:
        then = (self._first or self._saved).get("seeds", self._seeds)
        return self._pins is not None and bool(then[size] != self._seeds[size])

    @property
    def _is_unpinned(self) -> bool:
        """Whether the trial has drawn by a chance that no seed of the experiment's governs."""
        # A large seed may be the hash of a name, or be drawn from a typed one.
        has_names = any(isinstance(value, str) for value in self.changed.values())
        is_explained = has_names or self._has_other_seeds("typed")
        return self._draws_from_system or (self._has_other_seeds("large") and not is_explained)

    def is_accidental(self, *, is_resized: bool, folds: int) -> bool:
        """Whether a split that differs from the checkpoint's is chance, and not the user's doing.

        A fraction resizes the validation data. A fold moves all of it, and `folds` is then how
        many there would be, and otherwise 0.
        """
        if self._is_chosen(is_resized=is_resized, folds=folds):
            return False
        if self.is_searched:
            return self._is_unpinned or not (folds or self._may_be_searched())
        path = self._state.load_path
        if path is None or self._state.is_resuming or self._is_redrawn:
            return True
        if _has_this_code(path):
            return bool(self._pinned) or not is_resized
        # New code may make the same unseeded split by other draws.
        return bool(self._pinned & _SHUFFLES) and not (is_resized or folds)

    def _may_be_searched(self) -> bool:
        """Whether the trials' own code may mean their splits to differ, in a way not named."""
        return self._has_other_seeds("typed") or any(
            self._chosen or not isinstance(value, float) or _MAY_PLACE_A_WINDOW.search(key)
            for key, value in self.changed.items()
        )

    def _is_chosen(self, *, is_resized: bool, folds: int) -> bool:
        # A resume goes on with the same data, though it may find that in another place.
        names = _CHOOSES_SPLIT if self._state.is_resuming else _CHOOSES_DATA
        chooses_data = any(
            names.search(key) or (type(value) is int and value in self._chosen)
            for key, value in self.changed.items()
        )
        names_a_fold = folds and any(
            not isinstance(value, int | float) or (type(value) is int and 0 <= value <= folds)
            for value in self.changed.values()
        )
        # As with a seed of 100 plus a number of the repeat.
        is_reseeded = self._has_other_seeds("typed") and int in map(type, self.changed.values())
        is_reseeded &= not (self.is_searched or self._draws_from_system)
        return bool(chooses_data or names_a_fold or is_reseeded or (self.changed and is_resized))

    def warn_of_search(self, *, is_resized: bool, folds: int) -> None:
        """Warn that a split is not the search's, unless a hyperparameter plainly chose it."""
        if self._is_unpinned or not self._is_chosen(is_resized=is_resized, folds=folds):
            logger.warning(
                "This trial holds out other samples than the search's first trial, so their "
                "metrics may not be comparable. Unless a hyperparameter is meant to choose the "
                "split, give it a fixed seed."
            )

    def verify(self, training: Data, validation: Data, *, has_warned: bool = False) -> None:
        """Raise sooner than train on samples that were held out. Every rank calls this."""
        ranks, trial = self._ranks, self._trainer.trial
        roots = word_order.roots_of(trial, training=training.dataset, validation=validation.dataset)
        held = _HeldOut(training, validation)
        if self._saved:
            self._keep_word_order(roots, held)
        described = held.describe()
        complaint = None
        chiefs = ranks.broadcast(described if ranks.rank == 0 else None)
        if ranks.rank == 0 and self._saved:
            complaint = self._against_checkpoint(held, has_warned)
        elif ranks.rank == 0 and self.is_searched and described:
            if not self._first:
                self.share({}, training, validation)
            complaint = self._against_search(held, described, has_warned)
        elif ranks.rank and held.compare(chiefs).moved:
            complaint = (
                f"Rank {ranks.rank} drew another data split than the chief, and would train on "
                f"the chief's validation samples. {SEED_THE_SPLIT}"
            )
        if complaint := next(filter(None, ranks.allgather(complaint)), None):
            raise InvalidExperimentException(complaint)
        self._state.fingerprint = {
            "split_seed": self._pins.split_seed if self._pins else None,
            "ranks": ranks.size,
            **({"seeds": self._seeds} if self._pins else {}),
            "validation": described,
            "statistics": fingerprint.statistics({"trial": trial}, ()),
            "word_order": word_order.describe(roots),
        }

    def _keep_word_order(self, roots: dict[str, Any], held: "_HeldOut") -> None:
        saved, columns = self._saved["word_order"], self._saved["validation"]
        is_put_back = bool(word_order.put_back(roots, saved))
        if not word_order.hashes_differ(saved) or self._ranks.rank:
            return
        for path in held.differing(columns):
            is_relabelled = _is_relabelling(columns[path]["probes"].split(), held.probes[path])
            is_encoded = is_put_back and self._state.is_resuming and held.holds_ids(path)
            if not self.changed and (is_relabelled or is_encoded):
                raise word_order.refusal("The labels or words in the data are", saved)

    def _is_by_chance(self, change: "_Change") -> bool:
        # Data that each trial makes up from its own seed may well have as many of each label.
        is_doubtful = self._pins is not None and not (
            change.moved or self._state.is_resuming or self._draws_from_system
        )
        is_accidental = self.is_accidental(is_resized=change.is_resized, folds=change.folds)
        return is_accidental and (self._is_redrawn or not is_doubtful)

    def _against_search(
        self, held: "_HeldOut", described: dict[str, Any], has_warned: bool
    ) -> str | None:
        change = held.compare(self._first["validation"])
        if change.moved or change.is_dealt_again:
            if self._is_by_chance(change):
                return (
                    "This trial drew another data split than the search's first trial, and that "
                    "one cannot be put back. Going on would rank the trials on different "
                    f"validation samples. {SEED_THE_SPLIT}"
                )
            if not has_warned:
                self.warn_of_search(is_resized=change.is_resized, folds=change.folds)
        if described != self._first["validation"]:  # A later trial may take this for the first.
            self._state.attempt.link.append(Splits(self._as_split(described), automatic=True))
        return None

    def _against_checkpoint(self, held: "_HeldOut", has_warned: bool) -> str | None:
        if self._saved["ranks"] != self._ranks.size:
            self.changed["resources.slots_per_trial"] = None  # The user may shard the data.
        change = held.compare(self._saved["validation"])
        name = f"checkpoint {self._trainer.checkpoint_uuid}"
        if change.moved or change.is_dealt_again:
            if self._is_by_chance(change):
                return (
                    f"The data split is not the one that {name} was trained with, and it cannot "
                    "be put back. Going on would mix training and validation samples. "
                    f"{SEED_THE_SPLIT}"
                )
            if not has_warned:
                logger.warning(
                    "The data split is not the one that %s was trained with, so the validation "
                    "data may hold samples that it was trained on.",
                    name,
                )
        elif change.is_other_data and self._state.is_resuming and not self.changed:
            fact = f"The validation data is not what it was when {name} was saved"
            if self._spec.managed:
                return f"{fact}, so its split cannot be checked. {SEED_THE_SPLIT}"
            logger.warning("%s, so this resume is not exact.", fact)
        return None


def check_splits(trainer: Trainer, training: Any, validation: Any) -> None:
    """Verify a trial's splits once its loaders are built, for a controller that restores none."""
    SplitCheck(trainer).verify(*(Data(_dataset_of(data)) for data in (training, validation)))


class _Change(NamedTuple):
    """How the validation data differs from a description of it."""

    moved: bool = False  # Some of its rows are now training rows.
    is_dealt_again: bool = False  # The two sides have the same labels, shared out otherwise.
    is_other_data: bool = False  # Nothing shows that it holds the same samples.
    is_resized: bool = False
    folds: int = 0  # If all of its rows have gone, how many times it goes into the whole.


class _HeldOut:
    """The columns of the validation data, but for any that the training data has whole as well."""

    def __init__(self, training: Data, validation: Data) -> None:
        self._training = fingerprint.columns(*training)
        whole = {id(c.values) for c in self._training.values() if isinstance(c.rows, range)}
        self._columns = {
            path: column
            for path, column in fingerprint.columns(*validation).items()
            if not (isinstance(column.rows, range) and id(column.values) in whole)
            and not column.holds_positions
        }
        self.probes = {path: column.probes() for path, column in self._columns.items()}

    def describe(self) -> dict[str, Any]:
        return {
            path: {"rows": len(column.rows), "probes": " ".join(self.probes[path])}
            | {"total": self._total(path)}
            for path, column in self._columns.items()
        }

    def differing(self, then: Mapping[str, Any]) -> list[str]:
        shared = [path for path in self.probes if path in then]
        return [path for path in shared if then[path]["probes"].split() != self.probes[path]]

    def holds_ids(self, path: str) -> bool:
        return self._columns[path].holds_integers

    def compare(self, then: Mapping[str, Any]) -> _Change:
        if not (differing := self.differing(then)):
            return _Change()
        before = {path: then[path]["probes"].split() for path in self.probes if path in then}
        same = [probes for path, probes in before.items() if path not in differing]
        is_resized = any(then[p]["rows"] != len(self._columns[p].rows) for p in differing)
        is_same_samples = any(map(_are_distinct, same))
        has_lost = False
        for path in filter(lambda path: _are_distinct(before[path]), differing):
            column = self._columns[path]
            gone = set(before[path]).difference(column.probes(len(column.rows)))
            if gone and self._trains_on(path, gone):
                folds = self._folds(path) if gone == set(before[path]) else 0
                return _Change(moved=True, is_resized=is_resized, folds=folds)
            has_lost |= bool(gone)
            is_same_samples |= not (gone or is_resized)
        totals = ((then[path]["total"], self._total(path)) for path in differing)
        is_dealt_again = any(was is not None and was == now for was, now in totals)
        return _Change(
            is_dealt_again=is_dealt_again and not is_same_samples,
            is_other_data=has_lost and not (is_same_samples or any(map(_are_mixed, same))),
            is_resized=is_resized,
        )

    def _folds(self, path: str) -> int:
        trained = max(len(column.rows) for column in self._training.values())
        return trained // len(self._columns[path].rows) + 2

    def _trains_on(self, path: str, gone: set[str]) -> bool:
        """Whether training has more of these rows than duplicates and common values account for."""
        columns = [self._training[path]] if path in self._training else self._training.values()
        held = set(self.probes[path])
        for column in columns:
            count = len(column.rows)
            most = min(
                max(int(count * _SHARE_SEARCHED), _FEWEST_ROWS_SEARCHED), _MOST_ROWS_SEARCHED
            )
            trained = set(column.probes(most))
            usual = len(held & trained) / len(held)
            if len(gone & trained) / len(gone) > 2 * usual + min(most / count, 1) / 32:
                return True
        return False

    def _total(self, path: str) -> int | None:
        if path not in self._training:
            return None
        first, second = self._columns[path].total(), self._training[path].total()
        return None if first is None or second is None else first + second


def _are_distinct(probes: Sequence[str]) -> bool:
    """Whether a column tells samples apart, as labels do not."""
    return len(set(probes)) > 0.75 * len(probes)


def _are_mixed(probes: Sequence[str]) -> bool:
    """Whether labels are in an order that another split would not have by chance."""
    return sum(a != b for a, b in itertools.pairwise(probes)) > 2 * len(set(probes))


def _is_relabelling(then: Sequence[str], now: Sequence[str]) -> bool:
    """Whether the same labels, in the same pattern, have changed places with one another."""
    if len(then) != len(now) or set(then) != set(now) or len(then) < 3 * len(set(then)):
        return False
    return len(set(zip(then, now, strict=True))) == len(set(then))


def _dataset_of(data: Any) -> Any:
    return data.dataset if hasattr(data, "batch_sampler") else data


def _settings(hparams: Any, config: Any) -> dict[str, Any]:
    """The hyperparameters and the config's `data` by dotted key, as a checkpoint stores them."""
    given = {**plain(hparams or {}, fallback=repr), "config.data": (config or {}).get("data") or {}}
    settings = _flat(json.loads(json.dumps(plain(given, fallback=repr))), "")
    return {key: value for key, value in settings.items() if not _CHOOSES_LENGTH.search(key)}


def _flat(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {key: value}
    return {k: v for name, part in value.items() for k, v in _flat(part, f"{key}.{name}").items()}


def _has_this_code(checkpoint: Path) -> bool:
    """Whether the Python files in a checkpoint are those of the trial's working folder."""
    code = checkpoint / CODE_FOLDER
    pairs = [(saved, saved.relative_to(code)) for saved in code.rglob("*.py")]
    return bool(pairs) and all(
        own.is_file() and private_files.is_original_of(saved.read_bytes(), own.read_bytes())
        for saved, own in pairs
    )
