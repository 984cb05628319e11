"""The routes."""

import mimetypes
import time
from importlib import resources

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from mdlm.serving.access import Access
from mdlm.serving.engine import Engine
from mdlm.serving.exchange import Exchange, Service, json_response
from mdlm.serving.limits import Refusal
from mdlm.serving.planning import Planner
from mdlm.serving.requests import ChatBody, TextBody
from mdlm.serving.responses import Json, error_body

_FILES = {
    "/": "serving/page/index.html",
    "/chat.css": "serving/page/chat.css",
    "/chat.js": "serving/page/chat.js",
    "/cells.css": "inference/trace/cells.css",
    "/cells.js": "inference/trace/cells.js",
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def make_app(planner: Planner, engine: Engine, access: Access, name: str) -> FastAPI:
    """Returns the application for the model `name`. The page and /health need no key."""
    app = FastAPI(openapi_url=None)  # Its documentation pages would load scripts from elsewhere.
    api, service = APIRouter(dependencies=[Depends(access.check)]), Service(planner, engine, name)
    model = _described(planner, name)

    @api.post("/v1/chat/completions")
    async def chat() -> Response:
        return Exchange(service, ChatBody)

    @api.post("/v1/completions")
    async def complete() -> Response:
        return Exchange(service, TextBody)

    @api.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model]})

    @api.get("/v1/models/{_:path}")
    async def one_model() -> Response:
        return json_response(model)

    @api.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ready"})

    async def page(request: Request) -> Response:
        path = _FILES[request.scope["path"]]
        content = resources.files("mdlm").joinpath(path).read_bytes()
        return Response(content, 200, _PAGE_HEADERS, mimetypes.guess_type(path)[0])

    @app.exception_handler(Refusal)
    async def refused(_: Request, refusal: Refusal) -> Response:
        return json_response(error_body(refusal), refusal.status)

    @app.exception_handler(HTTPException)
    async def unknown(request: Request, error: HTTPException) -> Response:
        fix = "use POST /v1/chat/completions, POST /v1/completions or GET /v1/models"
        message = f"there is no route {request.method} {request.scope['path']:.100}; {fix}"
        return await refused(request, Refusal(error.status_code, message))

    for route in _FILES:
        app.get(route)(page)
    app.include_router(api)
    return app


def _described(planner: Planner, name: str) -> Json:
    """Returns OpenAI's model object, with what the page needs to know."""
    return {
        **{"id": name, "object": "model", "created": int(time.time()), "owned_by": "mdlm"},
        **{"sampler": planner.sampler_name, "samplers": planner.samplers()},
        "chat": bool(planner.model.tokenizer.chat_template),
        "puzzles": planner.model.description.task.fills_blanks,
    }
