"""Token authentication, CSRF protection and security headers.

Without a token, only loopback host names are accepted, which prevents DNS rebinding. With a token, every
request except the health check must present it. In both cases a mutating request must be JSON, and must be
same-origin or come from a client that is not a browser.
"""

import base64
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from transport.errors import UserError

_MIN_TOKEN_LENGTH = 16
HEALTH_PATH = "/health"

_SECURITY_HEADERS = frozendict(
    {
        # Plotly writes style attributes, so only styles may be inline.
        "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
        "img-src 'self' data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cross-Origin-Resource-Policy": "same-origin",
    }
)


def validate_auth_settings(host: str, token: str | None) -> None:
    """Raise `UserError` if `token` is weak or malformed, or is None while `host` is not loopback."""
    hint = "Set EDGESKETCH_TOKEN or give --token-file; `openssl rand -hex 16` makes one."
    if token is None and not _is_loopback(host):
        raise UserError(f"Listening on {host} would open the collector to the network with no token. {hint}")
    if token is not None and len(token) < _MIN_TOKEN_LENGTH:
        raise UserError(f"A token of under {_MIN_TOKEN_LENGTH} characters could be guessed. {hint}")
    if token is not None and not (token.isascii() and token.isprintable()):
        raise UserError(f"A token may hold only ASCII letters, digits and punctuation. {hint}")


class AuthMiddleware:
    """ASGI middleware that rejects unauthorized requests and adds security headers to every response."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        headers = Headers(scope=scope)
        rejection = self._authenticate_request(headers, scope["path"])
        if rejection is None and scope.get("method") not in ("GET", "HEAD"):
            rejection = _check_csrf(headers, scope.get("method"))
        await (rejection or self._app)(scope, receive, send_with_headers)

    def _authenticate_request(self, headers: Headers, path: str) -> Response | None:
        if self._token is None:
            if _is_loopback(_parse_host_name(headers.get("host", ""))):
                return None
            return build_error_response(
                403, "With no token set, the Host header must be localhost or 127.0.0.1."
            )
        if path == HEALTH_PATH or hmac.compare_digest(_parse_authorization(headers), self._token.encode()):
            return None
        rejection = build_error_response(
            401, "Give the token: as the password, with any user name, or as a Bearer token."
        )
        rejection.headers["WWW-Authenticate"] = 'Basic realm="edgesketch", charset="UTF-8"'
        return rejection


def _check_csrf(headers: Headers, method: str | None) -> Response | None:
    if "sec-fetch-site" in headers:
        is_cross_origin = headers["sec-fetch-site"] != "same-origin"
    else:
        is_cross_origin = "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
    if is_cross_origin:
        return build_error_response(403, "Cross-origin requests may not modify data.")
    if method != "DELETE" and headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        return build_error_response(415, "Send JSON, with Content-Type: application/json.")
    return None


def _parse_authorization(headers: Headers) -> bytes:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(credentials).partition(b":")[2]
        except ValueError:
            return b""
    return credentials.encode("latin-1") if scheme.lower() == "bearer" else b""


def _parse_host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def build_error_response(status_code: int, reason: str) -> Response:
    return JSONResponse({"error": reason}, status_code)
