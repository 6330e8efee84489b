"""Describes the routes in OpenAPI, and shows that description with Swagger UI's files served from here.

Operations refer to the models by name. The models' schemas are built only when the document is first asked
for: giving them to FastAPI as `response_model` would build them all while the server starts.
"""

import inspect
from collections.abc import Sequence
from importlib import resources
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.openapi.utils import get_openapi
from fastapi.responses import FileResponse, JSONResponse
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from hybrid.serve import page
from hybrid.serve.health import Health
from hybrid.serve.protocols.openai import OpenAIError
from hybrid.serve.protocols.protocol import Route
from hybrid.session import Session

REFERENCE = "#/components/schemas/{model}"
KEY_NOTE = "Needed only if the server was started with an API key."
SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer", "description": KEY_NOTE},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key", "description": KEY_NOTE},
}
SECURITY: list[dict[str, list[str]]] = [{name: []} for name in SECURITY_SCHEMES]
ACCESS_ERRORS = {401: "The API key is missing or wrong", 403: "The Host or Origin header is not allowed"}
SERVER_ERRORS = {500: "The request failed", 503: "Loading, shutting down, or the queue is full"}
BODY_ERRORS = {
    400: "The request is not valid, or its prompt is too long",
    413: "The body is over --max-body",
    415: "The body is compressed",
}


class DescribedApp(FastAPI):
    """FastAPI, with the protocols' models and the API key added to its OpenAPI document."""

    declared: Sequence[Route] = ()

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            document = get_openapi(title=self.title, version=self.version, routes=self.routes)
            components = {"schemas": model_schemas(self.declared), "securitySchemes": SECURITY_SCHEMES}
            self.openapi_schema = document | {"components": components}
        return self.openapi_schema

    def schema_response(self) -> Response:
        return JSONResponse(self.openapi())


class AnyOfUnions(GenerateJsonSchema):
    """Writes unions as `anyOf`, since a value may fit a catch-all member as well as its own."""

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}


def model_schemas(routes: Sequence[Route]) -> dict[str, Any]:
    models: list[type[BaseModel]] = [Health]
    for route in routes:
        models += [route.protocol.error_model, *route.replies, *route.events]
        models += [route.request] if route.method == "POST" else []
    _, document = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(models)],
        ref_template=REFERENCE,
        schema_generator=AnyOfUnions,
    )
    return dict(document["$defs"])


def reference(model: type[BaseModel]) -> dict[str, str]:
    return {"$ref": REFERENCE.format(model=model.__name__)}


def any_of(models: Sequence[type[BaseModel]]) -> dict[str, Any]:
    return {"schema": {"anyOf": [*map(reference, models)]} if len(models) > 1 else reference(models[0])}


def as_json(*models: type[BaseModel]) -> dict[str, Any]:
    return {"application/json": any_of(models)}


def failures(meanings: dict[int, str], model: type[BaseModel]) -> dict[str, Any]:
    return {
        str(code): {"description": meanings[code], "content": as_json(model)} for code in sorted(meanings)
    }


def operation(route: Route, model: str) -> dict[str, Any]:
    """Describes a protocol's route. `model` is a name that the server has, for an example."""
    protocol, content = route.protocol, as_json(*route.replies) if route.reply else {}
    if route.events:
        content[protocol.stream_type] = any_of(route.events)
    success = "The reply. A stream's schema is that of each event" if route.events else "The reply"
    described: dict[str, Any] = {
        "tags": [protocol.name],
        "summary": inspect.getdoc(route.handler) or route.path,
    }
    errors = ACCESS_ERRORS | SERVER_ERRORS
    if route.method == "POST":
        body = {"schema": reference(route.request), "example": route.example}
        described["requestBody"] = {"required": True, "content": {"application/json": body}}
        errors |= BODY_ERRORS
    elif names := route.request.model_fields:
        in_path = {"in": "path", "required": True, "schema": {"type": "string"}, "example": model}
        described["parameters"] = [{"name": name, **in_path} for name in names]
    if Session in route.parameters or "model" in route.request.model_fields:
        errors[404] = "There is no such model"
    responses = {"200": {"description": success, "content": content}} | failures(errors, protocol.error_model)
    return described | {"description": "", "security": SECURITY, "responses": responses}


def probe(summary: str) -> dict[str, Any]:
    """Describes a health probe."""
    return {"tags": ["Server"], "summary": summary, "responses": failures({200: "Yes", 503: "No"}, Health)}


def text(summary: str, media_type: str, keyed: bool = False) -> dict[str, Any]:
    """Describes a route whose reply has no model."""
    kind = "object" if media_type == "application/json" else "string"
    responses = {"200": {"content": {media_type: {"schema": {"type": kind}}}}}
    described: dict[str, Any] = {"tags": ["Server"], "summary": summary, "responses": responses}
    if keyed:
        described |= {"security": SECURITY, "responses": responses | failures(ACCESS_ERRORS, OpenAIError)}
    return described


def docs_page() -> Response:
    script, style, icon = page.DOCS_FILES
    response = get_swagger_ui_html(
        openapi_url=page.SCHEMA_PATH,
        title="hybrid API",
        swagger_js_url=script,
        swagger_css_url=style,
        swagger_favicon_url=icon,
        swagger_ui_parameters={"validatorUrl": None},  # the badge is an image from swagger.io
    )
    response.headers.update(page.DOCS_HEADERS)
    return response


def docs_file(request: Request) -> Response:
    name = request.scope["path"].rpartition("/")[2]
    return FileResponse(str(resources.files("fastapi_offline") / "static" / name))
