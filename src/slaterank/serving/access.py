"""Who may use the server: whoever has its key or, where it has none, only programs on its own machine."""

import base64
import ipaddress
import os
from contextlib import suppress
from secrets import compare_digest
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

KEY_VARIABLE = "SLATERANK_API_KEY"
_OWN_ADDRESSES = ("127.0.0.1", "::1", "::ffff:127.0.0.1")  # a sidecar proxy connects from another, such as 127.0.0.6
_FORWARDING = ("forwarded", "x-forwarded-", "via", "x-envoy-")
_CLIENT_ADDRESSES = ("x-real-ip", "x-client-ip", "true-client-ip", "cf-connecting")


def api_key() -> bytes:
    return os.environ.get(KEY_VARIABLE, "").encode()


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


async def authorise(request: Request) -> None:
    """A browser cannot send a bearer key, so for reading it may give the key as a Basic password."""
    key = request.app.state.key
    if not key:
        if not _is_local(request):
            raise HTTPException(403, f"Without {KEY_VARIABLE}, only programs on the server's own machine may use it.")
        return
    (scheme, _, given) = request.headers.get("authorization", "").partition(" ")
    secret = given.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
    if scheme.lower() == "basic" and request.method == "GET":
        with suppress(ValueError):
            secret = base64.b64decode(given).partition(b":")[2]
    if not compare_digest(secret, key):
        challenge = 'Basic realm="slaterank"' if request.url.path in ("/docs", "/openapi.json") else "Bearer"
        raise HTTPException(401, "Send the key as 'Authorization: Bearer <key>'.", {"WWW-Authenticate": challenge})


def _is_local(request: Request) -> bool:
    """A browser would send to loopback for any site's page, also under a name of that site's own."""
    headers = request.headers
    client = request.client.host if request.client else ""
    is_in_process = "." not in client and ":" not in client
    is_forwarded = any(name.startswith(_FORWARDING + _CLIENT_ADDRESSES) for name in headers)
    if is_forwarded or not (is_in_process or client in _OWN_ADDRESSES):
        return False
    if "origin" in headers or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        return False
    with suppress(ValueError):
        host = urlsplit(f"//{headers.get('host', '')}").hostname or ""
        return is_loopback(host) or "." not in host
    return False
