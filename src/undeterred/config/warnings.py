"""What a valid config asks for in vain, or may not mean."""

import unicodedata
from collections.abc import Iterator

from undeterred.config.experiment import COMPOSED_KEYS, ExperimentConfig
from undeterred.config.hyperparameters import is_group, written_entries
from undeterred.config.section import Ignored, Section
from undeterred.config.site import Site
from undeterred.config.tree import Node
from undeterred.config.wording import KeyPath, dotted

# Elsewhere a key's type settles what a word such as `no` means.
_UNTYPED_SECTIONS = ("hyperparameters", "data")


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
    for key, field in type(section).model_fields.items():
        value = getattr(section, key)
        reason = next((mark for mark in field.metadata if isinstance(mark, Ignored)), None)
        # A default asks for nothing, and a resolved config spells out every one of them.
        if reason and value != field.get_default(call_default_factory=True):
            yield (*path, key), reason
        elif isinstance(value, Section):
            yield from _ignored_keys(value, (*path, key))
        elif isinstance(value, list):
            for position, item in enumerate(value):
                if isinstance(item, Section):
                    yield from _ignored_keys(item, (*path, key, position))
