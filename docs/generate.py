"""Write the reference's generated parts from the command line and the config's schema.

Run `python docs/generate.py` after changing either. The results are committed, so that they can be
read without building the site, and tests/docs checks that they are current.
"""

import json
import re
from pathlib import Path

import typer.main

from undeterred.cli.app import app
from undeterred.config import json_schema

DOCS = Path(__file__).parent
MARKER = "<!-- docs/generate.py writes the rest of this page. -->"
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
TYPES = {"array": "list", "object": "mapping", "string": "text"}


def generated_files():
    """Return what each generated file should hold, by its path."""
    schema = json_schema()
    files = {DOCS / "config.schema.json": json.dumps(schema, indent=2) + "\n"}
    pages = {
        "command-options": commands(typer.main.get_command(app)),
        "config-keys": sections(schema),
    }
    for name, paragraphs in pages.items():
        path = DOCS / "reference" / f"{name}.md"
        by_hand = path.read_text("utf-8").partition(MARKER)[0]
        files[path] = by_hand + "\n\n".join([MARKER, *paragraphs]) + "\n"
    return files


def commands(group, path=()):
    """Yield the paragraphs about each command in a group, with those of inner groups last."""
    shown = [(name, command) for name, command in group.commands.items() if not command.hidden]
    for name, command in sorted(shown, key=lambda item: hasattr(item[1], "commands")):
        words = (*path, name)
        yield f"{'###' if path else '##'} `{' '.join(words)}`"
        yield one_line(command.help)
        if hasattr(command, "commands"):
            yield from commands(command, words)
            continue
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        usage = " ".join(["undeterred", *words, *map(placeholder, arguments)])
        yield f"Usage: `{usage}`"
        context = command.make_context(name, [], resilient_parsing=True)
        rows = [
            (f"`{each.get_help_record(context)[0]}`", default_of(each), one_line(each.help))
            for each in command.params
            if not each.hidden and (each.help or each not in arguments)
        ]
        if rows:
            yield table(("Argument", "Default", "Meaning"), rows)


def placeholder(argument):
    name = argument.metavar or argument.name.upper()
    if argument.nargs < 0 and not name.endswith("..."):
        name += "..."
    return name if argument.required or name.startswith("[") else f"[{name}]"


def default_of(parameter):
    if parameter.required:
        return "required"
    value = getattr(parameter.default, "value", parameter.default)
    return "" if value is None or value is False or value == "" else f"`{value}`"


def sections(schema):
    """Yield a table of keys for the config, and for each kind of mapping within it."""
    definitions = schema["$defs"]
    named = re.findall(r"#/\$defs/(\w+)", json.dumps([schema["properties"], definitions]))
    mappings = {name: definitions[name] for name in named if "properties" in definitions[name]}
    for name, section in {"TopLevel": schema, **mappings}.items():
        rows = [
            (
                f"`{key}`",
                type_of(value, definitions),
                "required" if key in section.get("required", ()) else default_in(value),
                one_line(value.get("description")),
            )
            for key, value in section["properties"].items()
        ]
        yield f"## {title(name)}"
        yield one_line(section["description"])
        yield table(("Key", "Type", "Default", "Meaning"), rows)


def type_of(value, definitions):
    if name := value.get("$ref", "").rpartition("/")[2]:
        if "properties" not in definitions[name]:
            return type_of(definitions[name], definitions)
        return f"[{title(name).lower()}](#{title(name).lower().replace(' ', '-')})"
    if "anyOf" in value:  # Every key takes null, which means its default.
        kinds = (type_of(kind, definitions) for kind in value["anyOf"] if kind != {"type": "null"})
        return " or ".join(dict.fromkeys(kinds))
    if choices := value.get("enum") or ("const" in value and [value["const"]]):
        return " or ".join(f"`{choice}`" for choice in choices)
    kind = value.get("type", "any")
    if isinstance(kind, list):  # A boolean, which may also be written as yes or no.
        kind = kind[0]
    if value.get("items"):
        return f"list of ({type_of(value['items'], definitions)})"
    bounds = " and ".join(f"{sign} {value[key]}" for key, sign in BOUNDS.items() if key in value)
    return f"{TYPES.get(kind, kind)} {bounds}".strip()


def default_in(value):
    return "" if value.get("default") is None else f"`{json.dumps(value['default'])}`"


def title(class_name):
    return re.sub(r"(?<=.)(?=[A-Z])", " ", class_name.removeprefix("Written")).capitalize()


def one_line(text):
    return " ".join((text or "").split())


def table(header, rows):
    cells = ([cell.replace("|", r"\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *cells))


if __name__ == "__main__":
    for file, text in generated_files().items():
        file.write_text(text, "utf-8")
