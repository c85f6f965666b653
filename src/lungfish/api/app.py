"""The routes."""

import secrets
import time
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar, cast

import structlog
import trio
from quart import Response, g, request
from quart_trio import QuartTrio
from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound, RequestEntityTooLarge, RequestTimeout
from werkzeug.routing import PathConverter

from lungfish import dashboard, models
from lungfish.api import body, guards, replies
from lungfish.api.anthropic.request import CountBody, MessagesBody
from lungfish.api.errors import ApiError, Json, from_refusal, internal, too_large
from lungfish.api.openai.request import ChatBody, CompletionBody
from lungfish.api.responses.codex import CodexBody
from lungfish.api.responses.request import ResponsesBody
from lungfish.api.writer import dumps
from lungfish.front.front import Front
from lungfish.front.stream import GenerationRequest, RefusedError
from lungfish.metrics import CONTENT_TYPE
from lungfish.sizes import format_size

log = structlog.get_logger()

# The key, in a request's ASGI scope, of a nursery that is cancelled when its answer is over or its client has left.
NURSERY = "lungfish.nursery"

_BODY_TIMEOUT = 120
_PARSE_IN_PLACE = 16 * 1024  # Up to this many bytes, a thread costs more than it spares the loop.
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}

_Replying = MessagesBody | ChatBody | CompletionBody | ResponsesBody
_Body = TypeVar("_Body", bound=_Replying | CountBody)
_REPLYING: dict[str, type[_Replying]] = {
    "/v1/messages": MessagesBody,
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
}


class _Anything(PathConverter):
    """A model's name may be a folder's path, leading slash and all."""

    regex = ".+"
    part_isolating = False


def create_app(front: Front, loopback: bool) -> QuartTrio:
    app = QuartTrio("lungfish", static_folder=None)
    app.config.update(MAX_CONTENT_LENGTH=body.MAX_BYTES, BODY_TIMEOUT=_BODY_TIMEOUT, RESPONSE_TIMEOUT=None)
    app.url_map.strict_slashes = False
    app.url_map.merge_slashes = False
    app.url_map.converters["anything"] = _Anything
    routes = _Routes(front, loopback)
    app.before_request(routes.guard)
    app.after_request(routes.label)
    app.register_error_handler(Exception, routes.error)
    for path, kind in _REPLYING.items():
        app.add_url_rule(path, path, routes.reply, methods=["POST"], defaults={"kind": kind})
    app.add_url_rule("/v1/messages/count_tokens", "count", routes.count, methods=["POST"])
    app.add_url_rule("/v1/models", "models", routes.models)
    app.add_url_rule("/v1/models/<anything:name>", "model", routes.model)
    app.add_url_rule("/health", "health", routes.health)
    app.add_url_rule("/status", "status", routes.status)
    app.add_url_rule("/metrics", "metrics", routes.metrics)
    app.add_url_rule("/api/hello", "hello", routes.hello)
    app.add_url_rule("/", "page", routes.asset)
    app.add_url_rule("/dashboard/<name>", "asset", routes.asset)
    return app


class _Routes:
    def __init__(self, front: Front, loopback: bool) -> None:
        self._front = front
        self._loopback = loopback
        self._started = int(time.time())
        # Parsers share the interpreter with the loop, which each further one would slow.
        self._parsing = trio.CapacityLimiter(2)

    async def guard(self) -> None:
        g.id = secrets.token_hex(12)
        g.names = {}
        settings = self._front.settings
        if settings.api_key and request.endpoint not in ("health", "page", "asset"):
            guards.check_key(request.headers, settings.api_key)
        if self._loopback:
            guards.check_local(request.headers, settings.host)

    async def label(self, response: Response) -> Response:
        response.headers["request-id"] = response.headers["x-request-id"] = g.id
        return response

    async def error(self, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = _from_http(error)
        explained = self._explain(g.id, g.names, error)
        path = request.path.rstrip("/")
        anthropic = path.startswith("/v1/messages") or (
            path not in _REPLYING and "anthropic-version" in request.headers
        )
        return _json(explained.anthropic() if anthropic else explained.openai(), explained.status, explained.headers)

    async def reply(self, kind: type[_Replying]) -> Response:
        if kind is ResponsesBody and request.headers.get("lungfish-client") == "codex":
            kind = CodexBody
        shape, asked = await self._read(kind)
        nursery = cast(dict[str, trio.Nursery], request.scope)[NURSERY]
        ticket = await nursery.start(self._front.serve, g.id, asked)
        writer = shape.writer(ticket, int(time.time()))
        explain = partial(self._explain, g.id, kind.names)
        if not shape.stream:
            return Response(await replies.whole(ticket, writer, explain), content_type="application/json")
        frames = await replies.stream(ticket, writer, explain)
        return Response(frames, content_type="text/event-stream; charset=utf-8", headers=_STREAM_HEADERS)

    async def count(self) -> Response:
        _, asked = await self._read(CountBody)
        return _json({"input_tokens": await self._front.count(g.id, asked)})

    async def models(self) -> Response:
        data = await self._models()
        return _json(
            {"object": "list", "data": data, "has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
        )

    async def model(self, name: str) -> Response:
        served_as = models.lookup(name, self._front.settings).name
        entries = await self._models()
        return _json(next((entry for entry in entries if entry["id"] == served_as), entries[0]))

    async def health(self) -> Response:
        if await self._front.healthy():
            return _json({"status": "ok"})
        message = "The server is starting, recovering or stopping. Try again shortly; /status has the details."
        return _json({"status": "unavailable", **ApiError(503, "unavailable", message).openai()}, 503)

    async def status(self) -> Response:
        status = await self._front.scheduler.status()
        actors = [actor.model_dump(mode="json") for actor in self._front.actors]
        scheduled = status.model_dump(mode="json") if status else {}
        return _json({"actors": actors, **scheduled, **self._front.metrics.summary()})

    async def metrics(self) -> Response:
        status = await self._front.scheduler.status()
        return Response(self._front.metrics.render(status, self._front.actors), content_type=CONTENT_TYPE)

    async def hello(self) -> Response:
        """Claude Code's check that it has a connection."""
        return _json({})

    async def asset(self, name: str = "index.html") -> Response:
        if (asset := dashboard.asset(name)) is None:
            raise NotFound
        return Response(asset.body, headers=asset.headers)

    async def _read(self, kind: type[_Body]) -> tuple[_Body, GenerationRequest]:
        def parse() -> tuple[_Body, GenerationRequest]:
            shape = cast(_Body, kind.parse(body.decode(raw)))
            return shape, shape.request()

        g.names = kind.names
        raw = await request.get_data(cache=False, as_text=False, parse_form_data=False)
        return parse() if len(raw) <= _PARSE_IN_PLACE else await trio.to_thread.run_sync(parse, limiter=self._parsing)

    async def _models(self) -> list[Json]:
        status = await self._front.scheduler.status()
        contexts = {model.name: model.context for model in status.models} if status else {}
        return [
            _model_entry(spec.name, contexts.get(spec.name) or spec.context, self._started)
            for spec in models.served(self._front.settings)
        ]

    def _explain(self, id: str, names: Mapping[str, str], error: Exception) -> ApiError:
        match error:
            case ApiError():
                explained = error
            case RefusedError(refusal=refusal):
                explained = from_refusal(refusal, names)
            case _:
                log.error("request failed", request=id, exc_info=error)
                explained = internal()
        self._front.metrics.refused(explained.code)
        # The message is left out, since it may quote the request.
        write = log.warning if explained.status >= 500 else log.info
        write("refused", request=id, cause=explained.code, status=explained.status)
        return explained


def _json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dumps(value), status, dict(headers or {}), content_type="application/json")


def _model_entry(name: str, context: int | None, created: int) -> Json:
    """With the fields of both dialects, since they share the route."""
    openai = {"id": name, "object": "model", "created": created, "owned_by": "lungfish"}
    created_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created))
    return openai | {"type": "model", "display_name": name, "created_at": created_at, "max_input_tokens": context}


def _from_http(error: HTTPException) -> ApiError:
    match error:
        case RequestEntityTooLarge():
            return too_large(f"The body is larger than {format_size(body.MAX_BYTES)}. Send a shorter request.")
        case NotFound():
            message = f"There is no such route. Replies come from POST {', '.join(_REPLYING)}. Check the base URL."
            return ApiError(404, "not_found", message)
        case MethodNotAllowed(valid_methods=methods):
            allowed = ", ".join(sorted(methods or ()))
            return ApiError(405, "method_not_allowed", f"This route takes {allowed}.", headers={"allow": allowed})
        case RequestTimeout():
            return ApiError(408, "request_timeout", f"The body did not arrive in {_BODY_TIMEOUT} s. Send it again.")
    return ApiError(400, "invalid_request", f"The request is not valid HTTP: {error.name}.")
