"""The JSON Schema of `sandbox.yaml` and the reference tables, derived from the keys."""

from collections.abc import Iterable
from typing import Any

from pysb_kernel.policy.profile import FILE_KEYS, KEYS, Key

_VARIABLE = {"type": "string", "pattern": r"\$\{"}


def json_schema() -> dict[str, Any]:
    profile = _mapping(KEYS.values())
    root = _mapping(FILE_KEYS.values())
    root["properties"]["version"]["anyOf"].append({"const": 1})
    root["properties"]["profiles"] = {
        "description": "Each profile, by its name",
        "type": ["object", "null"],
        "additionalProperties": profile,
    }
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "sandbox.yaml", **root}


def reference_table(keys: Iterable[Key]) -> str:
    rows = [f"| `{key.name}` | {key.type.form} | {key.meaning} | {key.left_out} |" for key in keys]
    return "\n".join(["| Key | Value | Meaning | Left out |", "|---|---|---|---|", *rows])


def _mapping(keys: Iterable[Key]) -> dict[str, Any]:
    properties = {key.name: {"description": key.meaning, **_value(key)} for key in keys}
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _value(key: Key) -> dict[str, Any]:
    one = dict(key.type.schema)
    if key.shape == "list":
        return {"anyOf": [{"type": "array", "items": one}, one]}
    if key.shape == "mapping":
        return {"type": ["object", "null"], "additionalProperties": one}
    return {"anyOf": [one, _VARIABLE]}
