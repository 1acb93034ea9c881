"""A config that is read on one machine, and checked on another with that one's site file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from undeterred.config._experiment import ExperimentConfig
from undeterred.config._load import LoadedConfig, _in_written_order, _misplacement
from undeterred.config._overrides import overridden
from undeterred.config._problems import problems_in
from undeterred.config._site import load_site
from undeterred.config._tree import Node, Reading, from_python
from undeterred.config._warnings import warnings_about
from undeterred.config._yaml import from_file


@dataclass(frozen=True)
class Draft:
    """Every value knows its file and line, so that mistakes are located wherever they are found."""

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

    def load(self, template: str | None = None) -> LoadedConfig:
        reading, site = Reading(mistakes=[*self.mistakes]), load_site()
        tree = site.beneath(self.tree, template)
        written = tree.plain()
        try:
            config = ExperimentConfig.model_validate(written)
        except ValidationError as error:
            for problem in _in_written_order(problems_in(error), tree):
                text = _misplacement(problem, written) or problem.text
                reading.report(tree.locate(problem.path), problem.path, text)
        if reading.mistakes:
            raise reading.refusal()
        return LoadedConfig(config, written, tuple(warnings_about(config, tree, site)), tree)
