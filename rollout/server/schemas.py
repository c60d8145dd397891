"""The bodies of routes in the OpenAPI description. Routes parse them with msgspec themselves."""

from typing import Any

import msgspec
from fastapi import FastAPI

_REFERENCE = "#/components/schemas/{name}"
_components: dict[str, Any] = {}


def _schema(kind: Any) -> dict[str, Any]:
    if isinstance(kind, tuple):
        return {"anyOf": list(map(_schema, kind))}
    (schema,), components = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
    _components.update(components)
    return schema


def takes(*kinds: Any, upload: bool = False) -> dict[str, Any]:
    """For `openapi_extra`: a JSON body with the fields of all `kinds`. A tuple is a choice."""
    content: dict[str, Any] = {}
    if kinds:
        content["application/json"] = {"schema": {"allOf": list(map(_schema, kinds))}}
    if upload:
        content["application/octet-stream"] = {"schema": {"type": "string", "format": "binary"}}
    return {"requestBody": {"content": content}}


def add_components(app: FastAPI, *more: Any) -> None:
    takes(*more)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(_components)
