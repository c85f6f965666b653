"""Who may call: the API key, on loopback the Host and Origin headers, and CORS for the origins that are allowed."""

import hmac
import ipaddress
from urllib.parse import urlsplit

import structlog
from werkzeug.datastructures import Headers

from lungfish.api.errors import ApiError
from lungfish.origins import host_matches, origin_matches
from lungfish.settings import Settings

log = structlog.get_logger()

_PREFLIGHT_SECONDS = 600  # How long a browser may keep the answer.
_MOST_QUOTED = 200  # Characters of a header.


def check_key(headers: Headers, key: str) -> None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
    # Header bytes arrive as Latin-1. Both are compared, so that the time taken tells nothing.
    matches = [hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in offered]
    if not any(matches):
        message = "The API key is missing or wrong. Send the server's --api-key as `x-api-key` or as a Bearer token."
        raise ApiError(401, "invalid_api_key", message, headers={"www-authenticate": "Bearer"})


def check_local(headers: Headers, settings: Settings) -> None:
    """Keeps out web pages, which can reach loopback by a form or by rebinding their own name."""
    host, origin = headers.get("host", ""), headers.get("origin", "")
    if host and not (_is_local(f"//{host}", settings.host) or host_matches(host, settings.allow_host)):
        message = (
            f"The server listens on loopback, and does not answer to the Host {host[:_MOST_QUOTED]!r}. Call it as "
            "localhost, or start it with --allow-host and that name."
        )
        raise ApiError(403, "foreign_host", message)
    own_page = origin in (f"http://{host}", f"https://{host}")  # The dashboard, under a name that is allowed.
    if origin and not (own_page or _is_local(origin, settings.host)):
        check_origin(headers, settings)


def check_origin(headers: Headers, settings: Settings) -> None:
    if not _allowed_origin(headers, settings):
        origin = headers["origin"][:_MOST_QUOTED]
        # A browser hides the answer from the page, so the log is where its author can learn the cause.
        log.warning("an origin needs --allow-origin to call", origin=origin)
        message = f"The Origin {origin!r} may not call this server. Start it with --allow-origin and that origin."
        raise ApiError(403, "foreign_host", message)


def is_preflight(method: str, headers: Headers) -> bool:
    """Whether a browser asks leave for a request. It never sends the key with that."""
    return method == "OPTIONS" and "origin" in headers and "access-control-request-method" in headers


def cors_headers(method: str, headers: Headers, settings: Settings) -> dict[str, str]:
    """For any answer, since a page must be able to read errors too."""
    cors = {"vary": "Origin"} if settings.allow_origin else {}
    if not (origin := _allowed_origin(headers, settings)):
        return cors
    cors["access-control-allow-origin"] = origin
    if not is_preflight(method, headers):
        return cors | {"access-control-expose-headers": "*"}
    return cors | {
        "access-control-allow-methods": headers["access-control-request-method"],
        # Each SDK has headers of its own, and a * would not cover Authorization.
        "access-control-allow-headers": headers.get("access-control-request-headers", ""),
        "access-control-allow-private-network": "true",  # Some versions of Chrome ask, for a page on the internet.
        "access-control-max-age": str(_PREFLIGHT_SECONDS),
    }


def _allowed_origin(headers: Headers, settings: Settings) -> str | None:
    origin = headers.get("origin")
    return origin if origin and origin_matches(origin, settings.allow_origin) else None


def _names_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.removesuffix(".") == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_local(url: str, own_host: str) -> bool:
    try:
        parts = urlsplit(url)
        _ = parts.port  # Raises unless it is a number.
    except ValueError:
        return False
    host = parts.hostname
    return host is not None and parts.username is None and (_names_loopback(host) or host == own_host.lower())
