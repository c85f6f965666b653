"""The routes. Each is a function under `@_routes`, but for those that give a reply, which are listed in `_REPLYING`."""

import secrets
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar, cast

import structlog
import trio
from quart import Blueprint, Response, current_app, g, request
from quart_trio import QuartTrio
from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound, RequestEntityTooLarge, RequestTimeout
from werkzeug.routing import PathConverter

from lungfish import dashboard, models
from lungfish.api import body, body_limit, guards
from lungfish.api.anthropic.request import CountBody, MessagesBody
from lungfish.api.errors import ApiError, from_refusal
from lungfish.api.ollama import embedding, listing
from lungfish.api.ollama import request as ollama
from lungfish.api.ollama.changes import CHANGES, refusal
from lungfish.api.ollama.writer import without_reply
from lungfish.api.openai.request import ChatBody, ChoiceBody, CompletionBody
from lungfish.api.pooling import EmbeddingsBody, PoolingBody, RerankBody, pooled_answer
from lungfish.api.responses.codex import CodexBody
from lungfish.api.responses.request import ResponsesBody
from lungfish.api.writer import Answer, dumps, streamed_answer, whole_answer
from lungfish.front.front import Front
from lungfish.front.stream import GenerationRequest, RefusedError
from lungfish.images.sight import sees
from lungfish.message import Json
from lungfish.messages.refusal import Broken
from lungfish.metrics import CONTENT_TYPE, Metrics
from lungfish.settings import ModelSpec

log = structlog.get_logger()

# The key, in a request's ASGI scope, of a nursery that is cancelled when its answer is over or its client has left.
NURSERY = "lungfish.nursery"

_BODY_TIMEOUT = 120
_PARSE_IN_PLACE = 16 * 1024  # Up to this many bytes, parsing is quicker than handing it to a thread.
_LONG_BODY = 2**20  # Longer ones queue apart, since each may take seconds.
_INTERNAL = Broken(message="The server failed on this request. Please report it, with the server's log.")
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}

T = TypeVar("T")
_Replying = MessagesBody | ChatBody | CompletionBody | ResponsesBody | ollama.ChatBody | ollama.GenerateBody
_Body = TypeVar("_Body", bound=_Replying | CountBody)
_REPLYING: dict[str, type[_Replying]] = {
    "/v1/messages": MessagesBody,
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/api/chat": ollama.ChatBody,
    "/api/generate": ollama.GenerateBody,
}


class _Anything(PathConverter):
    """A model's name may be a folder's path, leading slash and all."""

    regex = ".+"
    part_isolating = False


class App(QuartTrio):
    request_class = body_limit.LimitedRequest

    def __init__(self, front: Front, loopback: bool) -> None:
        super().__init__("lungfish", static_folder=None)
        self.front = front
        self.loopback = loopback
        self.started = int(time.time())
        # Two threads, so that no body waits for one other. Each takes the interpreter's lock from the event loop.
        self.short_bodies, self.long_bodies = trio.CapacityLimiter(2), trio.CapacityLimiter(2)
        self.config.update(BODY_TIMEOUT=_BODY_TIMEOUT, RESPONSE_TIMEOUT=None)
        self.url_map.strict_slashes = False
        self.url_map.merge_slashes = False
        self.url_map.converters["anything"] = _Anything
        for path, kind in _REPLYING.items():
            self.add_url_rule(path, path, _reply, methods=["POST"], defaults={"kind": kind})
        self.register_blueprint(_routes)


_app = cast(App, current_app)
_routes = Blueprint("routes", __name__)


async def _reply(kind: type[_Replying]) -> Response:
    if kind is ResponsesBody and request.headers.get("lungfish-client") == "codex":
        kind = CodexBody
    parsed, asked = await _read(kind)
    if isinstance(parsed, ollama.ReplyBody) and parsed.empty and parsed.keep_alive == 0:
        return _unload(parsed.model)
    nursery = cast(dict[str, trio.Nursery], request.scope)[NURSERY]
    writer: Answer
    if isinstance(parsed, ChoiceBody) and len(asked) * parsed.n > 1:
        writer = parsed.choices_writer(await nursery.start(_app.front.serve_choices, g.id, asked, parsed.n))
    else:
        writer = parsed.writer(await nursery.start(_app.front.serve, g.id, asked[0]))
    explain = partial(_explain, g.id, kind.names, _app.front.metrics)
    if not parsed.stream:
        return Response(await whole_answer(writer, explain), content_type="application/json")
    frames = await streamed_answer(writer, explain)
    return Response(frames, content_type=writer.content_type, headers=_STREAM_HEADERS)


@_routes.post("/v1/messages/count_tokens")
async def _count() -> Response:
    _, [asked] = await _read(CountBody)
    return _json({"input_tokens": await _app.front.count(g.id, asked)})


@_routes.post("/v1/embeddings")
async def _embeddings() -> Response:
    return await _pool(EmbeddingsBody)


@_routes.post("/v1/rerank")
@_routes.post("/v2/rerank")  # Where Cohere's current SDK sends it.
async def _rerank() -> Response:
    return await _pool(RerankBody)


@_routes.post("/api/embed")
async def _embed() -> Response:
    return await _pool(embedding.EmbedBody)


@_routes.post("/api/embeddings")
async def _old_embed() -> Response:
    return await _pool(embedding.OldEmbedBody)


async def _pool(kind: type[PoolingBody]) -> Response:
    g.names = kind.names
    parsed = await _parse(lambda decoded: kind.parse(decoded))
    nursery = cast(dict[str, trio.Nursery], request.scope)[NURSERY]
    explain = partial(_explain, g.id, kind.names, _app.front.metrics)
    pieces = await pooled_answer(parsed, partial(_app.front.pool, g.id, parsed.request()), nursery, explain)
    return Response(pieces, content_type="application/json")


@_routes.get("/v1/models")
async def _models() -> Response:
    data = await _model_entries(models.served(_app.front.settings))
    return _json(
        {"object": "list", "data": data, "has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
    )


@_routes.get("/v1/models/<anything:name>")
async def _model(name: str) -> Response:
    settings = _app.front.settings
    found = models.find(name, settings)
    [entry] = await _model_entries([found or settings.model])
    return _json(entry | {"fallback": found is None})


@_routes.get("/api/version")
async def _version() -> Response:
    return _json({"version": listing.VERSION})


@_routes.get("/api/tags")
async def _tags() -> Response:
    return _json(await trio.to_thread.run_sync(listing.tags, _app.front.settings))


@_routes.get("/api/ps")
async def _ps() -> Response:
    settings, status = _app.front.settings, await _app.front.scheduler.status()
    return _json(await trio.to_thread.run_sync(listing.loaded, settings, status.models if status else ()))


@_routes.post("/api/show")
async def _show() -> Response:
    front, asked = _app.front, await _parse(ollama.ShowBody.parse)
    spec = front.scheduler.as_opened(models.find(asked.model or asked.name, front.settings) or front.settings.model)
    abilities, context = await front.abilities(g.id, spec), (await _contexts()).get(spec.name)
    return _json(await trio.to_thread.run_sync(listing.shown, spec, front.settings, abilities, context))


def _unload(name: str | None) -> Response:
    """An unknown name does not stand for the default model here."""
    settings = _app.front.settings
    if not (spec := models.find(name or settings.model.name, settings)):
        raise ApiError(404, "not_found", f"No model answers to {str(name)[:100]!r}. /api/ps lists the loaded ones.")
    _app.front.unload(spec)
    return _json(without_reply(name, spec.name, "unload"))


@_routes.route(f"/api/<any({', '.join(CHANGES)}):change>", methods=["POST", "DELETE"])
@_routes.route("/api/blobs/<digest>", methods=["POST", "HEAD"])  # The first step of a create.
async def _change_models(change: str = "create", digest: str = "") -> Response:
    raise refusal(change)


@_routes.get("/health")
async def _health() -> Response:
    message = "The server is starting, recovering or stopping. Try again shortly; /status has the details."
    try:
        if await _app.front.healthy():
            return _json({"status": "ok"})
    except RefusedError as error:
        # This route needs no key, and a cause names files.
        cause = "A request gets the cause." if _app.front.settings.api_key else from_refusal(error.refusal, {}).message
        message = f"The server cannot serve its model. {cause}"
    return _json({"status": "unavailable", **ApiError(503, "unavailable", message).openai()}, 503)


@_routes.get("/status")
async def _status() -> Response:
    status = await _app.front.status()
    actors = [actor.model_dump(mode="json") for actor in _app.front.actors]
    scheduled = status.model_dump(mode="json") if status else {}
    return _json({"actors": actors, "draining": _app.front.draining, **scheduled, **_app.front.metrics.summary()})


@_routes.get("/metrics")
async def _metrics() -> Response:
    status = await _app.front.status()
    return Response(_app.front.metrics.render(status, _app.front.actors), content_type=CONTENT_TYPE)


@_routes.get("/api/hello")
async def _hello() -> Response:
    """Claude Code's check that it has a connection."""
    return _json({})


@_routes.get("/")
@_routes.get("/dashboard/<name>")
async def _dashboard(name: str = "index.html") -> Response:
    if (asset := dashboard.assets().get(name)) is None:
        raise NotFound
    return Response(asset.body, headers=asset.headers)


@_routes.before_app_request
async def _guard() -> Response | None:
    g.id = secrets.token_hex(12)
    g.names = {}
    settings = _app.front.settings
    preflight = guards.is_preflight(request.method, request.headers)
    if settings.api_key and not preflight and request.endpoint not in ("routes._health", "routes._dashboard"):
        guards.check_key(request.headers, settings.api_key)
    if _app.loopback:
        guards.check_local(request.headers, settings)
    elif _is_ollamas() and "origin" in request.headers and not settings.api_key:
        guards.check_origin(request.headers, settings)  # Any body is read as JSON, so a form needs no preflight.
    if preflight:
        guards.check_origin(request.headers, settings)
        return Response(b"", 204)  # With no body at all, Quart would read one through asyncio.
    return None


@_routes.after_app_request
async def _add_headers(response: Response) -> Response:
    response.headers["request-id"] = response.headers["x-request-id"] = g.id
    response.headers.update(guards.cors_headers(request.method, request.headers, _app.front.settings))
    return response


@_routes.app_errorhandler(Exception)
async def _error(error: Exception) -> Response:
    # The dashboard learns from a poll whether it needs a key, and has the right one. That is only logged.
    polling = request.method == "GET" and request.headers.get("lungfish-client") == "dashboard"
    key_check = polling and isinstance(error, ApiError) and error.status == 401
    explained = _explain(g.id, g.names, None if key_check else _app.front.metrics, error)
    path = request.path.rstrip("/")
    if _is_ollamas():
        return _json(explained.ollama(), explained.status, explained.headers)
    anthropic = path.startswith("/v1/messages") or (path not in _REPLYING and "anthropic-version" in request.headers)
    return _json(explained.anthropic() if anthropic else explained.openai(), explained.status, explained.headers)


def _is_ollamas() -> bool:
    return request.path.startswith("/api/") and request.endpoint != "routes._hello"


async def _read(kind: type[_Body]) -> tuple[_Body, list[GenerationRequest]]:
    """With a request for each of its prompts."""

    def parse(decoded: Json) -> tuple[_Body, list[GenerationRequest]]:
        parsed = cast(_Body, kind.parse(decoded))
        return parsed, parsed.requests() if isinstance(parsed, ChoiceBody) else [parsed.request()]

    g.names = kind.names
    return await _parse(parse)


async def _parse(read: Callable[[Json], T]) -> T:
    def parse() -> T:
        return read(body.decode(body_limit.within_limit(raw)))

    raw = await request.get_data(cache=False, as_text=False, parse_form_data=False)
    if len(raw) <= _PARSE_IN_PLACE:
        return parse()
    return await trio.to_thread.run_sync(
        parse, limiter=_app.long_bodies if len(raw) > _LONG_BODY else _app.short_bodies
    )


def _explain(id: str, names: Mapping[str, str], metrics: Metrics | None, error: Exception) -> ApiError:
    """Also counts and logs it. The log leaves out the message, which may quote the request."""
    match error:
        case ApiError():
            explained = error
        case HTTPException():
            explained = _from_http(error)
        case RefusedError(refusal=refusal):
            explained = from_refusal(refusal, names)
        case _:
            log.error("request failed", request=id, exc_info=error)
            explained = from_refusal(_INTERNAL, names)
    if metrics:
        metrics.refused(explained.code)
    write = log.warning if explained.status >= 500 else log.info
    write("refused", request=id, cause=explained.code, status=explained.status)
    return explained


async def _contexts() -> dict[str, int | None]:
    status = await _app.front.scheduler.status()
    return {model.name: model.context for model in status.models} if status else {}


async def _model_entries(specs: list[ModelSpec]) -> list[Json]:
    contexts = await _contexts()
    seeing = await trio.to_thread.run_sync(lambda: {spec.name: sees(spec.path) for spec in specs})
    return [_model_entry(it, contexts.get(it.name) or it.context, seeing[it.name], _app.started) for it in specs]


def _json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dumps(value), status, dict(headers or {}), content_type="application/json")


def _model_entry(spec: ModelSpec, context: int | None, images: bool, created: int) -> Json:
    """With the fields of both dialects, since they share the route."""
    openai = {"id": spec.name, "object": "model", "created": created, "owned_by": "lungfish"}
    created_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created))
    anthropic = {"type": "model", "display_name": spec.name, "created_at": created_at, "lifecycle": "active"}
    inputs = {"max_input_tokens": context, "input_modalities": ["text", "image"] if images else ["text"]}
    return openai | anthropic | inputs | {"task": spec.task}


def _from_http(error: HTTPException) -> ApiError:
    match error:
        case RequestEntityTooLarge():
            return body_limit.too_long()
        case NotFound():
            message = f"There is no such route. Replies come from POST {', '.join(_REPLYING)}. Check the base URL."
            return ApiError(404, "not_found", message)
        case MethodNotAllowed(valid_methods=methods):
            allowed = ", ".join(sorted(methods or ()))
            return ApiError(405, "method_not_allowed", f"This route takes {allowed}.", headers={"allow": allowed})
        case RequestTimeout():
            return ApiError(408, "request_timeout", f"The body did not arrive in {_BODY_TIMEOUT} s. Send it again.")
    return ApiError(400, "invalid_request", f"The request is not valid HTTP: {error.name}.")
