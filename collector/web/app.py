"""The ASGI application: routes, middleware and exception handlers."""

from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from collector.store.database import UNAVAILABLE_ERRORS
from collector.web.api import OPERATIONS, Health, build_openapi_document
from collector.web.auth import AuthMiddleware, build_error_response
from collector.web.context import RequestContext, Services
from collector.web.pages import PAGES, render_page
from transport.errors import UserError

_MAX_BODY_BYTES = 16 * 1024


def create_app(services: Services, token: str | None) -> Starlette:
    """Build the collector's ASGI application.

    Args:
        services: The dependencies of the request handlers.
        token: The secret that requests must present, or None to accept only loopback host names.

    Returns:
        An application that serves the pages, the API, the metrics and the static files.
    """
    app = Starlette(
        routes=[
            *(Route(path, _create_endpoint(handler)) for path, handler in PAGES.items()),
            *(
                Route(
                    operation.path,
                    _create_endpoint(operation.handler, operation.body_type),
                    methods=[operation.method],
                )
                for operation in OPERATIONS
            ),
            Route("/openapi.json", lambda _: JSONResponse(build_openapi_document())),
            Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
            Mount("/plotly", StaticFiles(packages=[("plotly", "package_data")])),
        ],
        middleware=[Middleware(AuthMiddleware, token=token), Middleware(GZipMiddleware, compresslevel=3)],
        exception_handlers=dict.fromkeys(
            (HTTPException, UserError, msgspec.DecodeError, *UNAVAILABLE_ERRORS), _handle_exception
        ),
    )
    app.state.services = services
    return app


def _create_endpoint(
    handler: Callable[..., object], body_type: type | None = None
) -> Callable[[Request], Awaitable[Response]]:
    """Wrap `handler`: decode the body as `body_type`, run it in a worker thread, and encode its result."""

    async def handle_request(request: Request) -> Response:
        body: list[object] = (
            [msgspec.json.decode(await _read_body(request), type=body_type)] if body_type else []
        )
        result = await run_in_threadpool(handler, RequestContext.from_request(request), *body)
        if isinstance(result, Response):
            return result
        status_code = 503 if isinstance(result, Health) and not result.ok else 200
        return Response(msgspec.json.encode(result), status_code, media_type="application/json")

    return handle_request


async def _read_body(request: Request) -> str:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_BODY_BYTES:
            raise HTTPException(413, f"A request body may have at most {_MAX_BODY_BYTES:,} bytes.")
    return body.decode(errors="replace")


def _handle_exception(request: Request, error: Exception) -> Response:
    status_code, reason = 400, str(error)
    if isinstance(error, HTTPException):
        status_code, reason = error.status_code, error.detail
    elif isinstance(error, UNAVAILABLE_ERRORS):
        status_code, reason = 503, "The store cannot be reached. The collector's log says why."
    if "text/html" in request.headers.get("accept", ""):
        return render_page(RequestContext.from_request(request), "error.html", status_code, reason=reason)
    return build_error_response(status_code, reason)
