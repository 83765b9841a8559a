"""The OpenAPI document, made from the table of operations."""

from typing import Any, TypedDict

import msgspec

from dirac_wms import __version__
from dirac_wms.api.operations.table import Table


class Error(TypedDict):
    code: str
    message: str
    details: dict[str, Any]


class ErrorReply(TypedDict):
    error: Error


def _content(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}


def document(table: Table) -> dict[str, Any]:
    operations = list(table.operations.values())
    types = [
        ErrorReply,
        *(kind for operation in operations for kind in (operation.arguments, operation.result)),
    ]
    (error, *schemas), components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    paths = {
        f"/api/v1/{operation.name}": {
            "post": {
                "operationId": operation.name,
                "summary": operation.summary,
                "description": f"Roles: {', '.join(sorted(operation.roles))}.",
                "requestBody": {"required": True, **_content(arguments)},
                "responses": {
                    "200": {"description": "The result.", **_content(result)},
                    "default": {"description": "A refusal.", **_content(error)},
                },
            }
        }
        for operation, arguments, result in zip(operations, schemas[::2], schemas[1::2], strict=True)
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "dirac-wms", "version": __version__},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
