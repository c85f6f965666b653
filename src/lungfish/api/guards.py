"""Who may call: the API key, and on loopback the Host and Origin headers."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from werkzeug.datastructures import Headers

from lungfish.api.errors import ApiError


def check_key(headers: Headers, key: str) -> None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
    # Header bytes arrive as Latin-1. Both are compared, so that the time taken tells nothing.
    matches = [hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in offered]
    if not any(matches):
        message = "The API key is missing or wrong. Send the server's --api-key as `x-api-key` or as a Bearer token."
        raise ApiError(401, "invalid_api_key", message, headers={"www-authenticate": "Bearer"})


def check_local(headers: Headers, own_host: str) -> None:
    """Keeps out web pages, which can reach loopback by a form or by rebinding their own name."""
    for name, prefix in (("Host", "//"), ("Origin", "")):
        value = headers.get(name)
        if value and not _is_local(prefix + value, own_host):
            message = (
                f"The {name} header is not this machine's, and the server listens on loopback only. Call it as "
                "localhost, or start it with --host and --api-key to serve other machines."
            )
            raise ApiError(403, "foreign_host", message)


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
