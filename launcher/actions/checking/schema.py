"""Builds a JSON Schema of the experiment file, for editors."""

import ast
import inspect
import itertools
from collections.abc import Mapping
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from train_entry.config.experiment import Experiment
from train_entry.config.loop import DataSection
from train_entry.config.mixture import run_keys
from train_entry.config.optimization import OPTIMIZERS, SCHEDULES
from train_entry.config.section import IMPORT_PATH, Section
from train_entry.tasks.registry import BUILT_IN, spec_class


class _WithDocstrings(GenerateJsonSchema):
    """A schema generator that describes each key by its attribute's docstring.

    pydantic's `use_attribute_docstrings` would read the source at every import, which slows every command.
    """

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result, section = super().model_schema(schema), schema["cls"]
        for owner in reversed([base for base in section.__mro__ if issubclass(base, Section)]):
            definition: Any = ast.parse(inspect.getsource(owner)).body[0]
            for pair in itertools.pairwise(definition.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))) if (
                        name in section.model_fields
                    ):
                        key = section.model_fields[name].alias or name
                        result["properties"][key]["description"] = inspect.cleandoc(text)
        return result


def experiment_schema() -> dict[str, Any]:
    specs = {name: spec_class(name) for name in BUILT_IN}
    sections: list[type[Section]] = [Experiment, *OPTIMIZERS.values(), *SCHEDULES.values()]
    sections += [section for spec in specs.values() for section in (spec.Model, spec.Data)]
    references, shared = models_json_schema(
        [(section, "validation") for section in dict.fromkeys(sections)], schema_generator=_WithDocstrings
    )

    def reference(section: type[Section]) -> dict[str, Any]:
        return references[section, "validation"]

    def by_type(types: Mapping[str, type[Section]], default: str) -> dict[str, Any]:
        cases = [
            {"if": _has("type", name, name != default), "then": reference(section)} for name, section in types.items()
        ]
        return {"type": "object", "properties": {"type": _one_of_or_own(types)}, "allOf": cases}

    for spec in specs.values():
        _add_sources(shared["$defs"][reference(spec.Data)["$ref"].rpartition("/")[2]], spec.Data, shared["$defs"])
    root = shared["$defs"].pop("Experiment")
    root["required"] = ["name", "task"]
    root["properties"] |= {
        "task": _one_of_or_own(BUILT_IN),
        "model": {"type": "object"},
        "data": {"type": "object"},
        "optimizer": by_type(OPTIMIZERS, "adamw"),
        "schedule": by_type(SCHEDULES, "constant"),
    }
    root["allOf"] = [
        {
            "if": _has("task", name, True),
            "then": {"properties": {"model": reference(spec.Model), "data": reference(spec.Data)}},
        }
        for name, spec in specs.items()
    ]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, **shared}


def _add_sources(schema: dict[str, Any], section: type[DataSection], definitions: dict[str, Any]) -> None:
    """Gives the schema of a task's `data` the keys of a source. What it requires may then lie in the sources."""
    keys, of_the_run = schema["properties"], run_keys(section)
    own = {key: value for key, value in keys.items() if key not in of_the_run}
    source = {
        "type": "object",
        "properties": own | definitions["DataSource"]["properties"],
        "additionalProperties": False,
    }
    keys["sources"] = {"type": "object", "additionalProperties": source, "description": keys["sources"]["description"]}
    schema["anyOf"] = [{"required": schema.pop("required", [])}, {"required": ["sources"]}]


def _has(key: str, value: str, required: bool) -> dict[str, Any]:
    return {"properties": {key: {"const": value}}, "required": [key] if required else []}


def _one_of_or_own(names: Mapping[str, object]) -> dict[str, Any]:
    return {"anyOf": [{"enum": list(names)}, {"type": "string", "pattern": f"^{IMPORT_PATH.pattern}$"}]}
