"""The keys and types that a dataset's records have, as a JSON Schema, and records as JSON text."""

import json
import math
from typing import Any

from vlm_ddp.dataset.readers.json_rows import Number

type Schema = dict[str, Any]  # its "type" is always a list


def of(value: Any) -> Schema:
    if isinstance(value, dict):
        properties = {key: of(item) for key, item in value.items()}
        return {"type": ["object"], "properties": properties, "additionalProperties": False}
    if isinstance(value, list):
        items: Schema = {}
        for item in value:
            items = merged(items, of(item))
        return {"type": ["array"], "items": items}
    if isinstance(value, Number):
        return {"type": ["integer" if value.lstrip("-").isdecimal() else "number"]}
    if isinstance(value, bool):
        return {"type": ["boolean"]}
    return {"type": ["null" if value is None else "string"]}


def merged(first: Schema, second: Schema) -> Schema:
    """A schema that takes the values of both. Neither is changed."""
    if not first or not second or first == second:
        return first or second
    both = first | second
    types = {*first["type"], *second["type"]}
    if "number" in types:
        types.discard("integer")
    both["type"] = sorted(types)
    if "items" in both:
        both["items"] = merged(first.get("items", {}), second.get("items", {}))
    if "properties" in both:
        old, new = first.get("properties", {}), second.get("properties", {})
        both["properties"] = {key: merged(old.get(key, {}), new.get(key, {})) for key in old | new}
    return both


def extended(trained: Schema, found: Schema) -> Schema:
    """The fields that have trained stay as they are. Other fields follow them."""
    if "properties" not in trained:
        return trained or found
    old, new = trained["properties"], found.get("properties", {})
    return trained | {"properties": old | {key: new[key] for key in new if key not in old}}


def with_every_field(schema: Schema) -> Schema:
    """For a whole record. It names each field, so that a missing value has a probability too."""
    if "properties" not in schema:
        return schema
    fields = {key: merged(kind, of(None)) for key, kind in schema["properties"].items()}
    return schema | {"properties": fields, "required": list(fields)}


def is_text(schema: Schema) -> bool:
    return set(schema["type"]) <= {"string", "null"}


def as_trained(value: Any, schema: Schema) -> Any:
    """Keys take the schema's order. One without a value is left out, unless it is required."""
    if isinstance(value, list):
        return [as_trained(item, schema.get("items", {})) for item in value]
    if not isinstance(value, dict):
        return value
    properties, required = schema.get("properties", {}), schema.get("required", ())
    keys = [key for key in properties | value if value.get(key) is not None or key in required]
    return {key: as_trained(value.get(key), properties.get(key, {})) for key in keys}


def completed(value: Any, schema: Schema) -> Any:
    """With None for each key that is left out, and for each empty text."""
    if isinstance(value, list):
        return [completed(item, schema.get("items", {})) for item in value]
    if not isinstance(value, dict):
        return None if value == "" else value
    properties = schema.get("properties", {})
    return {key: completed(value.get(key), properties.get(key, {})) for key in properties | value}


def as_json(value: Any) -> str:
    """As `json.dumps` writes it, but 9.00 stays 9.00."""
    if isinstance(value, dict):
        members = [f"{as_json(key)}: {as_json(item)}" for key, item in value.items()]
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return str(value) if isinstance(value, Number) else json.dumps(value, ensure_ascii=False)


def as_text(value: Any) -> str:
    """For a cell of a sheet or a table."""
    if value is None:
        return ""
    return str(value) if isinstance(value, str) else as_json(value)


def parse(text: str) -> Any:
    """None if the text is not JSON."""
    try:
        return json.loads(text, parse_float=finite, parse_constant=finite)
    except (ValueError, RecursionError):
        return None


def finite(text: str) -> float | None:
    number = float(text)
    return number if math.isfinite(number) else None
