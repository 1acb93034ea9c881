"""The JSON Schema that editors use to complete and check a config as it is written."""

from typing import Any, get_args

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from undeterred.config.experiment import ExperimentConfig
from undeterred.config.hyperparameters import RANGE_TYPES, Hyperparameter
from undeterred.config.length import Length, write_length
from undeterred.config.scalars import YAML_1_1_BOOLEANS
from undeterred.config.searchers import AdaptiveAshaSearcher, AsyncHalvingSearcher
from undeterred.config.section import Ignored


def json_schema() -> dict[str, Any]:
    schema = ExperimentConfig.model_json_schema(schema_generator=_AsWritten)
    definitions = schema["$defs"]
    definitions["SearchSpace"] = _search_space()
    definitions["GridCounts"] = _grid_counts()
    for searcher in (AsyncHalvingSearcher, AdaptiveAshaSearcher):
        _allow_older_halving(definitions[searcher.__name__])
    return {
        "$schema": _AsWritten.schema_dialect,
        **schema,
        "if": {"properties": {"searcher": {"properties": {"name": {"const": "grid"}}}}},
        "then": {"properties": {"hyperparameters": {"additionalProperties": _ref("GridCounts")}}},
    }


class _AsWritten(GenerateJsonSchema):
    """Describes what may be written, which is wider than what the models hold."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        # A pattern, because editors would offer every member of an enum as a completion.
        return {"type": ["boolean", "string"], "pattern": f"^({'|'.join(YAML_1_1_BOOLEANS)})$"}

    def encode_default(self, dft: Any) -> Any:
        return write_length(dft) if isinstance(dft, Length) else super().encode_default(dft)

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        section = super().model_schema(schema)
        for key, field in schema["cls"].fields_by_key().items():
            written = section["properties"][key]
            if "const" in written:
                # The models default a searcher's name or a type, but a file has to give it.
                section["required"] = [key, *section.get("required", [])]
                written["description"] = schema["cls"].__doc__
            elif not field.is_required():
                written = section["properties"][key] = _or_null(written)
            for mark in field.metadata:
                if isinstance(mark, Ignored):
                    written["description"] = f"Such keys are ignored, as {mark.value}."
        return section


def _ref(name: str) -> dict[str, Any]:
    return {"$ref": f"#/$defs/{name}"}


def _or_null(schema: dict[str, Any]) -> dict[str, Any]:
    notes: dict[str, Any] = {
        key: schema.pop(key) for key in ("description", "default") if key in schema
    }
    options = schema["anyOf"] if schema.keys() == {"anyOf"} else [schema]
    null = {"type": "null"}
    return {**notes, "anyOf": options if null in options else [*options, null]}


def _search_space() -> dict[str, Any]:
    typed = {"anyOf": [_ref(kind.__name__) for kind in get_args(Hyperparameter)]}
    entry = {
        "if": {"type": "object"},
        "then": {"if": {"required": ["type"]}, "then": typed, "else": _ref("SearchSpace")},
    }
    return {"type": "object", "additionalProperties": entry}


def _grid_counts() -> dict[str, Any]:
    return {
        "if": {"required": ["type"]},
        "then": {
            "if": {"properties": {"type": {"enum": list(RANGE_TYPES)}}},
            "then": {"required": ["count"]},
        },
        "else": {"additionalProperties": _ref("GridCounts")},
    }


def _allow_older_halving(searcher: dict[str, Any]) -> None:
    newer = ["time_metric", "max_time"]
    for key in newer:
        searcher["required"].remove(key)
        searcher["properties"][key] = _or_null(searcher["properties"][key])
    searcher["anyOf"] = [{"required": newer}, {"required": ["max_length"]}]
