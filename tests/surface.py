"""List the public surface, a line for each thing. `python tests/surface.py` writes surface.txt.

Python names are read from the source and not imported, so no framework has to be installed.
"""

import ast
import functools
import sys
from pathlib import Path

import typer.main

import undeterred
from undeterred.cli.app import app
from undeterred.server import pages
from undeterred.server.app import _API

PINNED = Path(__file__).with_name("surface.txt")
SOURCE = Path(undeterred.__file__).parents[1]

# A class that several export is spelt out under the first.
PUBLIC = """
    errors check util workload search core client harness.noop callbacks clearml pytorch
    pytorch.callbacks pytorch.samplers pytorch.tensorboard_writer lightning keras keras.callbacks
    transformers estimator experimental.client experimental.core_v2
""".split()  # noqa: SIM905
# Their public side is what `undeterred` exports, the commands, routes and shims below, or nothing.
INTERNAL = {
    *("archive", "catalog", "cli", "compare", "compat", "config", "doctor", "journal", "launch"),
    *("link", "orchestration", "runtime", "server", "service", "storage", "system", "tracking"),
}
_MODULES = [*(f"undeterred.{name}" for name in PUBLIC), "undeterred"]
# Only our own client and trials call these.
_INTERNAL_ROUTES = ("/api/v1/store/", "/api/v1/attempts/")


def listing():
    return [
        *python_names(),
        *shims(),
        *launchers(),
        *commands(typer.main.get_command(app)),
        *routes(),
    ]


def python_names():
    first_names = {}
    for module in _MODULES:
        for name in sorted(_exports(module)):
            public, (home, node) = f"{module}.{name}", _definition(module, name)
            if not isinstance(node, ast.ClassDef):
                yield _described(public, node)
            elif (first := first_names.setdefault(node, public)) != public:
                yield f"{public} is {first}"
            else:
                yield from _class_lines(public, home, node)


def _class_lines(public, module, node):
    """What it has from a public class is left to that class's lines."""
    bases, inherited = [], set()
    for base in node.bases:
        home, parent = _parent(module, base)
        if parent in _public_definitions():
            inherited |= _member_lines(home, parent)
        if parent in _public_definitions() or not isinstance(parent, ast.ClassDef):
            bases.append(ast.unparse(base))
    yield f"{public} class({', '.join(bases)})"
    yield from (f"{public}.{line}" for line in sorted(_member_lines(module, node) - inherited))


def _member_lines(module, node):
    return {_described(name, inner) for name, inner in _members(module, node).items()}


@functools.cache
def _public_definitions():
    return {_definition(m, name)[1] for m in _MODULES for name in _exports(m)} - {None}


def launchers():
    for path in sorted((SOURCE / "undeterred/launch").glob("*.py")):
        if (SOURCE / "undeterred/compat/shims/determined/launch" / path.name).exists():
            yield f"import undeterred.launch.{path.stem}".removesuffix(".__init__")


def shims():
    folder = SOURCE / "undeterred/compat/shims"
    modules = (".".join(path.relative_to(folder).parts) for path in folder.rglob("*.py"))
    return sorted(f"import {m.removesuffix('.py').removesuffix('.__init__')}" for m in modules)


def commands(command, path="undeterred", first_paths=None):
    first_paths = {} if first_paths is None else first_paths
    inner = getattr(command, "commands", {})
    identity = frozenset((name, each.help) for name, each in inner.items())
    if inner and (first := first_paths.setdefault(identity, path)) != path:
        yield f"$ {path} is {first}"
        return
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    words = (p.name.upper() + "..." * (p.nargs < 0) for p in arguments)
    needed = (word if p.required else f"[{word}]" for word, p in zip(words, arguments, strict=True))
    yield " ".join(["$", path, *needed])
    for option in (p for p in command.params if p not in arguments):
        takes = " VALUE" * (not option.is_flag) + " (required)" * option.required
        yield from (f"$ {path} {flag}{takes}" for flag in (*option.opts, *option.secondary_opts))
    for name in sorted(inner, key=lambda name: (inner[name].hidden, name)):
        yield from commands(inner[name], f"{path} {name}", first_paths)


def routes():
    lines = set()
    for router in (pages.router, *(each.router for each in _API)):
        for route in router.routes:
            for start in (f"{method} {route.path_format}" for method in route.methods):
                lines |= {start, *(f"{start} {each}" for each in _parameters(route.dependant))}
    public = (line for line in lines if not line.split()[1].startswith(_INTERNAL_ROUTES))
    return sorted(public, key=lambda line: (line.split()[1], line))


def _parameters(dependant):
    for form, parameters in (("?{}", dependant.query_params), ("body.{}", dependant.body_params)):
        for parameter in parameters:
            yield form.format(parameter.alias) + " (required)" * parameter.field_info.is_required()
    for inner in dependant.dependencies:
        yield from _parameters(inner)


def _file(module):
    path = SOURCE / module.replace(".", "/")
    return next((p for p in (path / "__init__.py", path.with_suffix(".py")) if p.is_file()), None)


@functools.cache
def _namespace(module):
    return dict(_bindings(ast.parse(_file(module).read_bytes()).body))


def _bindings(statements):
    """Each name with the statement that binds it, or for an import with (module, name)."""
    for node in statements:
        match node:
            case ast.If():
                yield from _bindings([*node.orelse, *node.body])
            case ast.ImportFrom(names=[ast.alias(name="*")]):
                yield from ((name, (node.module, name)) for name in _exports(node.module))
                yield "*", node.module
            case ast.ImportFrom():
                yield from ((a.asname or a.name, (node.module, a.name)) for a in node.names)
            case ast.FunctionDef() if any(map(_is_a_setter, node.decorator_list)):
                yield f"{node.name}.setter", node
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name, node
            case ast.Assign(targets=targets) | ast.AnnAssign(target=targets):
                for target in targets if isinstance(targets, list) else [targets]:
                    names = getattr(target, "elts", [target])
                    yield from ((name.id, node) for name in names if isinstance(name, ast.Name))


def _is_a_setter(decorator):
    return getattr(decorator, "attr", None) == "setter"


def _exports(module):
    names = _namespace(module)
    if isinstance(listed := names.get("__all__"), ast.AST):
        return ast.literal_eval(listed.value)
    own = {name for name, bound in names.items() if isinstance(bound, ast.AST)} - {"logger"}
    if module == "undeterred":
        own |= {name for name in dir(undeterred) if not name.startswith("_")}
    if "*" in names:
        own |= set(_exports(names["*"]))
    return [name for name in own if not name.startswith("_")]


def _definition(module, name):
    """The module and the statement that a name comes from. None for a module or a library's."""
    bound = _namespace(module).get(name) if _file(module) else None
    if isinstance(bound, tuple):
        return (module, None) if bound == (module, name) else _definition(*bound)
    if isinstance(bound, ast.Assign) and isinstance(bound.value, ast.Name):
        return _definition(module, bound.value.id)
    return module, bound


def _parent(module, base):
    match base.value if isinstance(base, ast.Subscript) else base:
        case ast.Name(id=name):
            return _definition(module, name)
        case ast.Attribute(value=ast.Name(id=owner), attr=name) if owner in _namespace(module):
            return _definition(".".join(_namespace(module)[owner]), name)
    return module, None


def _members(module, node):
    found = {}
    for base in reversed(node.bases):
        home, parent = _parent(module, base)
        if isinstance(parent, ast.ClassDef) and parent is not node:
            found |= _members(home, parent)
    for inner in ast.walk(node):
        match inner:
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                found.setdefault(name, None)
    for name, inner in _bindings(node.body):
        found[name] = inner
        if isinstance(inner, ast.ClassDef):
            found |= {f"{name}.{k}": v for k, v in _members(module, inner).items()}
    return {name: bound for name, bound in found.items() if _is_public(name)}


def _is_public(member):
    is_special = member.startswith("__") and member.endswith("__")
    is_plumbing = member in ("__post_init__", "__slots__", "__repr__", "model_config")
    # Through these, our own code gets from a user's handle to the state behind it.
    is_ours = member in ("__attempt__", "__recorder__", "__state__", "__subscription__")
    return (is_special or not member.startswith("_")) and not (is_plumbing or is_ours)


def _described(name, node):
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
        return f"{name} = {node.value.value!r}"
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return name
    decorators = {ast.unparse(each).rpartition(".")[2] for each in node.decorator_list}
    if decorators & {"property", "cached_property", "setter"}:
        return name
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"{name}({ast.unparse(node.args)})" + " abstract" * ("abstractmethod" in decorators)


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else PINNED).write_text("\n".join(listing()) + "\n")
