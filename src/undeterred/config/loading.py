"""Load a config from a file or a mapping, check it, and warn of what it asks for in vain."""

import os
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from pydantic import ValidationError

from undeterred.config.experiment import COMPOSED_KEYS, ExperimentConfig
from undeterred.config.hyperparameters import is_group, written_entries
from undeterred.config.merge import overridden
from undeterred.config.problems import KeyPath, Problem, dotted, problems_in
from undeterred.config.secrets import secrets_of
from undeterred.config.section import UNKNOWN_KEY, Ignored, Section
from undeterred.config.site import Site, load_site
from undeterred.config.tree import Node, Reading, from_python
from undeterred.config.yaml import from_file
from undeterred.system.masking import Masker

# Elsewhere a key's type settles what a word such as `no` means.
_UNTYPED_SECTIONS = ("hyperparameters", "data")


@dataclass(frozen=True)
class LoadedConfig:
    config: ExperimentConfig
    written: dict[str, Any] = field(repr=False)
    """What the user wrote, with overrides and the site file applied, but no built-in defaults."""
    warnings: tuple[str, ...]
    tree: Node = field(repr=False, compare=False)

    def locate(self, dotted_key: str) -> str:
        """Say where a key was set, such as `const.yaml:12`, or else its enclosing section."""
        return self.tree.locate(tuple(dotted_key.split(".")))


@dataclass(frozen=True)
class Draft:
    """A config that is read on one machine, and may be checked with another's site file.

    Every value knows its file and line, so that mistakes are located wherever they are found.
    """

    tree: Node
    mistakes: list[str]

    @classmethod
    def read(
        cls, source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()
    ) -> "Draft":
        reading = Reading()
        if isinstance(source, Mapping):
            tree = from_python(source, "config", (), reading)
        else:
            tree = from_file(source, reading)
        for override in overrides:
            tree = overridden(tree, override, reading)
        return cls(tree, reading.mistakes)

    def load(
        self, template: str | None = None, *, reveal: Callable[[Any], Any] = lambda plain: plain
    ) -> LoadedConfig:
        """Check the config. `reveal` puts secrets back into one that was stored without them."""
        reading, site = Reading(mistakes=[*self.mistakes]), load_site()
        tree = site.beneath(self.tree, template)
        written = reveal(tree.plain())
        try:
            config = ExperimentConfig.model_validate(written)
        except ValidationError as error:
            for problem in _in_written_order(problems_in(error), tree):
                text = _misplacement(problem, written) or problem.text
                reading.report(tree.locate(problem.path), problem.path, text)
        masker = Masker({}, known=secrets_of(written) if isinstance(written, dict) else ())
        if reading.mistakes:
            reading.mistakes = [*map(masker.text, reading.mistakes)]
            raise reading.refusal()
        warnings = map(masker.text, warnings_about(config, tree, site))
        return LoadedConfig(config, written, tuple(warnings), tree)


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    template: str | None = None,
) -> LoadedConfig:
    """Read a config from a YAML file or a mapping, and apply `a.b=value` overrides in order.

    The site's template of that name, and then its defaults, fill in what the config leaves out.
    Raises `InvalidConfigurationException`, whose message lists every mistake found.
    """
    return Draft.read(source, overrides).load(template)


def _in_written_order(problems: list[Problem], tree: Node) -> list[Problem]:
    positions = {path: position for position, (path, _) in enumerate(tree.walk())}
    return sorted(problems, key=lambda p: positions.get(p.path, positions.get(p.path[:-1], 0)))


def _misplacement(problem: Problem, written: Any) -> str | None:
    """Explain an unknown key that is spelt correctly but belongs somewhere else."""
    if not problem.text.startswith(UNKNOWN_KEY) or len(problem.path) > 2:
        return None
    *section, key = problem.path
    homes = _sections_with(key)
    if tuple(section) in homes:
        tag = "name" if section == ["searcher"] else "type"
        variant = written[section[0]].get(tag) or "not set"
        return f"does not apply when {dotted((*section, tag))} is {variant}"
    if len(homes) == 1:
        place = f"under {dotted(homes[0])}" if homes[0] else "at the top level"
        return f"{UNKNOWN_KEY}; it belongs {place}"
    return None


def _sections_with(key: str | int) -> list[KeyPath]:
    homes: list[KeyPath] = [()] if key in ExperimentConfig.model_fields else []
    for name, section in ExperimentConfig.model_fields.items():
        variants = get_args(section.annotation) or (section.annotation,)
        if any(key in getattr(variant, "fields_by_key", dict)() for variant in variants):
            homes.append((name,))
    return homes


def warnings_about(config: ExperimentConfig, tree: Node, site: Site) -> Iterator[str]:
    ignored = dict(_ignored_keys(config, ()))
    if config.environment.python and config.environment.python == site.python_for(tree).value:
        del ignored["environment", "image"]
    for reason in Ignored:
        if keys := [dotted(path) for path, its_reason in ignored.items() if its_reason is reason]:
            yield f"{tree.origin}: these keys are ignored, as {reason.value}: {', '.join(keys)}"
    for path, node in tree.walk():
        if node.doubt and path[0] in _UNTYPED_SECTIONS:
            yield f"{node.origin}: {dotted(path)} {node.doubt}"
        # Only warned of: code or a file's name may have the same form, and then they match.
        if any(map(_is_decomposed, (*path[-1:], node.value))) and path[0] not in COMPOSED_KEYS:
            yield (
                f"{node.origin}: {dotted(path)} has an accent stored apart from its letter, so it "
                "differs from the same text when typed; type it again, unless it names a file"
            )
    if any("CUDA_VISIBLE_DEVICES" in config.environment.variables(on) for on in ("cpu", "cuda")):
        yield (
            f"{tree.locate(('environment', 'environment_variables'))}: CUDA_VISIBLE_DEVICES is "
            "ignored, as a trial sees just the GPUs that it holds; set it for `undeterred run`"
        )
    for path, entry in written_entries(tree.plain().get("hyperparameters"), ("hyperparameters",)):
        if is_group(entry) and ("vals" in entry or {"minval", "maxval"} <= entry.keys()):
            yield (
                f"{tree.locate(path)}: {dotted(path)} has no type, so it is a group of constants "
                "and is not searched"
            )


def _is_decomposed(written: object) -> bool:
    return isinstance(written, str) and not unicodedata.is_normalized("NFC", written)


def _ignored_keys(section: Section, path: KeyPath) -> Iterator[tuple[KeyPath, Ignored]]:
    for key, info in type(section).model_fields.items():
        value = getattr(section, key)
        reason = next((mark for mark in info.metadata if isinstance(mark, Ignored)), None)
        # A default asks for nothing, and a resolved config spells out every one of them.
        if reason and value != info.get_default(call_default_factory=True):
            yield (*path, key), reason
        elif isinstance(value, Section):
            yield from _ignored_keys(value, (*path, key))
        elif isinstance(value, list):
            for position, item in enumerate(value):
                if isinstance(item, Section):
                    yield from _ignored_keys(item, (*path, key, position))
