"""What in a project's source will not work here, found without running or importing anything."""

import ast
import functools
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

from undeterred.launch.shims import SHIMS
from undeterred.orchestration.host.paths import CONTAINER_FOLDER

_SOURCE = Path(__file__).parents[3]
_PACKAGES = frozenset({"determined", "determined_common", "model_hub"})
_MENTIONS = (b"determined", b"model_hub", b"/tmp")
# Slower than looking for the words, but spares the parsing of files whose prose says "determined".
_USE = re.compile(rb"""(?:import\s|from\s|,)\s*(?:determined|model_hub)|["']/(?:tmp|run/det)""")
_DIFFERS_BY_TRIAL = re.compile(r"trial_?id|trial\.id|getpid|uuid", re.IGNORECASE)

_Finding = tuple[int, str]


def scan(files: Mapping[str, Path]) -> list[str]:
    """Warnings as `file:line: text`, given the files' names in the project and their sources."""
    # The shims come first on the path, but a project may carry its own copy of model_hub.
    has_hub = any("model_hub" in name.removesuffix(".py").split("/") for name in files)
    packages = _PACKAGES - {"model_hub"} if has_hub else _PACKAGES
    found = []
    for name in sorted(files):
        if name.endswith(".py") and (tree := _parsed(files[name])):
            nodes = list(ast.walk(tree))
            findings = {*_lacking(nodes, packages), *_unsafe_paths(nodes)}
            found += [f"{name}:{line}: {text}" for line, text in sorted(findings)]
    return found


def _parsed(path: Path) -> ast.Module | None:
    try:
        source = path.read_bytes()
        if not any(word in source for word in _MENTIONS) or not _USE.search(source):
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Such as for an invalid escape in the user's text.
            return ast.parse(source)
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _unsafe_paths(nodes: list[ast.AST]) -> Iterator[_Finding]:
    harmless = {part for node in nodes for part in _harmless_parts(node)}
    for node in nodes:
        if not isinstance(node, ast.Constant) or not isinstance(node.value, str):
            continue
        if re.match(r"/tmp(/|$)", node.value) and node not in harmless:
            advice = "use tempfile, which gives each trial its own folder"
            yield node.lineno, f"parallel trials would share the path {node.value!r}; {advice}"
        elif node.value.startswith(str(CONTAINER_FOLDER)):
            yield node.lineno, f"there is no {CONTAINER_FOLDER} here; use a relative path"


def _harmless_parts(node: ast.AST) -> list[ast.expr]:
    """The pieces of an expression that do not start a path, or start one of the trial's own."""
    if isinstance(node, ast.JoinedStr):
        fields = (ast.unparse(part) for part in node.values if isinstance(part, ast.FormattedValue))
        return node.values if any(map(_DIFFERS_BY_TRIAL.search, fields)) else node.values[1:]
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return node.right.values if isinstance(node.right, ast.JoinedStr) else [node.right]
    if isinstance(node, ast.Call) and re.search("mk[ds]temp|Temporary", _dotted(node.func)):
        return [keyword.value for keyword in node.keywords]
    return []


def _lacking(nodes: list[ast.AST], packages: frozenset[str]) -> Iterator[_Finding]:
    imported: dict[str, str] = {}
    uses: list[tuple[int, str]] = []
    for node in nodes:
        for line, full_name, local_name, meaning in _imports(node):
            if full_name.partition(".")[0] in packages:
                uses.append((line, full_name))
                if _first_lacking(meaning) is None:
                    imported[local_name] = meaning
    # A name such as `det` or `client` may also be a variable, whose attributes are its own.
    variables = {node.arg for node in nodes if isinstance(node, ast.arg)} | _assigned(nodes)
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            first, _, rest = _dotted(node).partition(".")
            if first in imported and first not in variables:
                uses.append((node.lineno, f"{imported[first]}.{rest}"))
    for line, full_name in uses:
        if lacking := _first_lacking(full_name):
            yield line, f"Undeterred does not provide {lacking}"


def _imports(node: ast.AST) -> Iterator[tuple[int, str, str, str]]:
    """Each import's line and full name, the name that it binds, and what that stands for."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            package = alias.name.partition(".")[0]
            meaning = alias.name if alias.asname else package
            yield node.lineno, alias.name, alias.asname or package, meaning
    elif isinstance(node, ast.ImportFrom) and not node.level:
        for alias in node.names:
            full_name = f"{node.module}.{alias.name}".removesuffix(".*")
            yield node.lineno, full_name, alias.asname or alias.name, full_name


def _assigned(nodes: list[ast.AST]) -> set[str]:
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}


def _dotted(node: ast.expr) -> str:
    """`a.b.c`, with nothing in place of `a` if that is not a plain name."""
    names = []
    while isinstance(node, ast.Attribute):
        names.append(node.attr)
        node = node.value
    return ".".join([node.id if isinstance(node, ast.Name) else "", *reversed(names)])


def _first_lacking(full_name: str) -> str | None:
    """The shortest start of a name that the shims lack. Classes are not looked into."""
    parts = full_name.split(".")
    offered: frozenset[str] = frozenset()
    for length, part in enumerate(parts, 1):
        name = ".".join(parts[:length])
        inside = _shim_names(name)
        if inside is None:
            return None if part in offered or part.startswith("__") else name
        offered = inside
    return None


@functools.cache
def _shim_names(module: str) -> frozenset[str] | None:
    """None unless the module is a shim that can be imported."""
    tree = _module(SHIMS, module)
    if tree is None or any(isinstance(statement, ast.Raise) for statement in tree.body):
        return None
    names = _names_in(tree)
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name("mirror"), args=[_, ast.Constant(str(original))]):
                names |= _our_names(original)
    return frozenset(names)


@functools.cache
def _our_names(module: str) -> frozenset[str]:
    tree = _module(_SOURCE, module)
    return frozenset(_names_in(tree) if tree else ())


def _module(root: Path, name: str) -> ast.Module | None:
    path = root.joinpath(*name.split("."))
    for file in (path / "__init__.py", path.with_suffix(".py")):
        if file.is_file():
            return ast.parse(file.read_bytes())
    return None


def _names_in(module: ast.Module) -> set[str]:
    """The names that one of our modules binds, and those that it lists for lazy loading."""
    names: set[str] = set()
    statements = list(module.body)
    while statements:
        match statements.pop():
            case ast.If(body=body, orelse=orelse):
                statements += body + orelse
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.ImportFrom(module=str(source), names=[ast.alias("*")]):
                names |= _our_names(source)
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                names |= {alias.asname or alias.name for alias in aliases}
            case ast.Assign() | ast.AnnAssign() as assignment:
                parts = list(ast.walk(assignment))
                texts = (part.value for part in parts if isinstance(part, ast.Constant))
                names |= _assigned(parts) | {word for text in texts for word in str(text).split()}
    return names
