"""The site file: what everyone on a machine has in common."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, JsonValue, ValidationError

from undeterred.config.experiment import ExperimentConfig
from undeterred.config.merge import merged
from undeterred.config.problems import Problem, not_a_choice, problems_in
from undeterred.config.section import PositiveCount, Section, Text
from undeterred.config.tree import Node, Reading, from_python
from undeterred.config.yaml import from_file
from undeterred.errors import InvalidConfigurationException

VARIABLE = "UNDETERRED_SITE"
DEFAULT_FILE = Path("/etc/undeterred/site.yaml")


class _SiteFile(Section):
    defaults: dict[str, JsonValue] = Field({})
    images: dict[str, Text] = Field({})
    templates: dict[str, dict[str, JsonValue]] = Field({})
    slots_per_user: PositiveCount | None = None
    executor: Literal["local", "ray", "slurm"] = "local"
    server_url: Annotated[str, Field(pattern=r"^https?://[^\s?#@]+$")] | None = None


@dataclass(frozen=True)
class Site:
    """The settings of the site file."""

    slots_per_user: int | None
    executor: str
    # Where a cluster's nodes reach the `undeterred serve` of this machine's store.
    server_url: str | None
    _tree: Node

    def beneath(self, config: Node, template: str | None) -> Node:
        """The config over the template, and both over the defaults."""
        if not isinstance(config.value, dict):
            return config
        layers = [] if template is None else [self._template(template)]
        # An image outranks a lower layer's `python`, so it is looked up before each is added.
        for layer in (*layers, self._tree.get("defaults")):
            config = merged(self._with_python(config), layer)
        return self._with_python(config)

    def python_for(self, config: Node) -> Node:
        """The `environment.python` that the config's image stands for. Its value may be None."""
        image = config.get("environment").get("image")
        variants = [image, *map(image.get, ("cuda", "gpu", "rocm", "cpu"))]
        images = self._tree.get("images")
        known = (images.get(name.value) for name in variants if isinstance(name.value, str))
        return next((python for python in known if python.value), Node(None, image.origin))

    def _with_python(self, config: Node) -> Node:
        python = self.python_for(config)
        if python.value is None:
            return config
        environment = Node({"python": python}, python.origin)
        return merged(config, Node({"environment": environment}, python.origin))

    def _template(self, name: str) -> Node:
        templates = self._tree.get("templates").children()
        if name in templates:
            return templates[name]
        if templates:
            problem = not_a_choice(name, map(str, templates))
            raise InvalidConfigurationException(f"{self._tree.origin}: the template {problem}")
        raise InvalidConfigurationException(
            f"There is no template {name}: {self._tree.origin} defines none under templates."
        )


def load_site() -> Site:
    """Read the site file. Raises `InvalidConfigurationException`, listing its mistakes."""
    reading = Reading(subject="site file")
    named = os.environ.get(VARIABLE)
    if named or DEFAULT_FILE.exists():
        tree = from_file(named or DEFAULT_FILE, reading, may_be_empty=True)
    else:
        tree = from_python({}, str(DEFAULT_FILE), (), reading)
    problems = list(_problems_in_partial_configs(tree))
    settings = _SiteFile()
    try:
        settings = _SiteFile.model_validate(tree.plain())
    except ValidationError as error:
        problems += problems_in(error)
    for path, text in problems:
        reading.report(tree.locate(path), path, text)
    if reading.mistakes:
        raise reading.refusal()
    server_url = settings.server_url and settings.server_url.rstrip("/")
    return Site(settings.slots_per_user, settings.executor, server_url, tree)


def _problems_in_partial_configs(site: Node) -> Iterator[Problem]:
    defaults = site.get("defaults")
    if in_defaults := _problems_in(defaults):
        yield from (Problem(("defaults", *path), text) for path, text in in_defaults)
        return  # Every template would repeat them.
    for name, template in site.get("templates").children().items():
        for path, text in _problems_in(merged(template, defaults)):
            yield Problem(("templates", name, *path), text)


def _problems_in(partial: Node) -> list[Problem]:
    if isinstance(partial.value, dict):
        try:
            ExperimentConfig.model_validate(partial.plain())
        except ValidationError as error:
            return [problem for problem in problems_in(error) if not _is_left_to_configs(problem)]
    return []


def _is_left_to_configs(problem: Problem) -> bool:
    """A config can supply a missing key, unless that belongs in an item of a list."""
    is_in_a_list = any(isinstance(step, int) for step in problem.path)
    return problem.text.startswith("is required") and not is_in_a_list
