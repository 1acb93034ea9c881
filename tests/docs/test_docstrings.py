"""Every class and function in the API reference has a docstring that covers its arguments."""

import re

import griffe
import pytest
import surface
from docs.pages import PAGES, ROOT

MANUAL = "".join(page.path.read_text("utf-8") for page in PAGES)
MODULES = re.findall(r"^::: (\S+)", MANUAL, re.MULTILINE)


def load(package, folder):
    return griffe.load(
        package, search_paths=[folder], allow_inspection=False, docstring_parser="google"
    )


@pytest.fixture(scope="module")
def package():
    return load("undeterred", ROOT / "src")


def gaps(owner, names):
    """Say what the docstrings of these members of a module or a class lack."""
    for name in names:
        member = owner[name]
        if member.is_alias and not member.target_path.startswith(f"{owner.package.name}."):
            continue
        member = member.final_target if member.is_alias else member
        if member.is_class:
            yield from class_gaps(member)
        elif member.is_function or "property" in member.labels:
            yield from function_gaps(member)


def function_gaps(function):
    classes = [function.parent, *function.parent.mro()] if function.parent.is_class else []
    # An override may leave its contract to the method that it overrides.
    versions = [cls.members[function.name] for cls in classes if function.name in cls.members]
    if function.name.startswith("on_") and classes:
        if classes[-1].bases:
            return  # The hook is a framework's, which documents it.
        if not any(version.docstring for version in versions):
            yield f"{versions[-1].path} has no docstring"
        else:  # A class may explain once the arguments that its hooks share.
            yield from argument_gaps(versions[-1], [*versions, *classes])
    elif any(version.docstring for version in [function, *versions]):
        if function.is_function:
            yield from argument_gaps(function, [function, *versions])
    elif function.is_function or function.name not in explained(classes):
        yield f"{function.path} has no docstring"


def class_gaps(cls):
    if not cls.docstring:
        yield f"{cls.path} has no docstring"
    # Objects that are handed to users, such as a `Run`, have no public constructor.
    elif "__init__" in cls.all_members and re.search(rf"\b{cls.name}\(", MANUAL):
        yield from argument_gaps(cls, [cls, *cls.mro(), cls["__init__"]])
    yield from gaps(cls, [name for name in cls.all_members if not name.startswith("_")])


def argument_gaps(member, versions):
    names = [each.name for each in member.parameters if each.name not in ("self", "cls")]
    known = explained(versions)
    if missing := [name for name in names if name not in known and not name.startswith("_")]:
        yield f"{member.path} leaves out {', '.join(missing)}"


def explained(members):
    """The names that their docstrings list under a heading such as `Args:`, or quote as code."""
    names = set()
    for docstring in (member.docstring for member in members if member.docstring):
        names |= set(re.findall(r"`\**(\w+)`", docstring.value))
        names |= set(re.findall(r"^ +\**(\w+):", docstring.value, re.MULTILINE))
    return names


def exports(module):
    return re.findall(rf"^{re.escape(module)}\.(\w+)(?![\w.])", surface.PINNED.read_text(), re.M)


@pytest.mark.parametrize("module", MODULES)
def test_public_names_have_docstrings_that_cover_their_arguments(package, module):
    owner = package.modules_collection[module]
    names = [name for name in exports(module) if name in owner.members]  # Not lazy submodules.
    assert names
    assert sorted(set(gaps(owner, names))) == []


def test_every_public_module_is_in_the_reference():
    public = {f"undeterred.{name}" for name in surface.PUBLIC}
    assert public - set(MODULES) == {"undeterred.experimental.client"}  # The client, again.


def test_a_missing_docstring_or_argument_is_caught(tmp_path):
    (tmp_path / "sample.py").write_text(
        "def bare(): ...\n"
        'def partial(a, b, c):\n    """Add `a`.\n\n    Args:\n        b: More.\n    """\n'
        'class Base:\n    """A base."""\n    def hook(self, x):\n        """Take `x`."""\n'
        "class Child(Base):\n    def hook(self, x): ...\n"
    )
    module = load("sample", tmp_path)
    assert list(gaps(module, module.members)) == [
        "sample.bare has no docstring",
        "sample.partial leaves out c",
        "sample.Child has no docstring",
    ]
