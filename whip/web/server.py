"""Serves the app on a loopback port."""

import secrets
import socket
from collections.abc import Callable
from contextlib import closing

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware

from whip.api.project import Project
from whip.errors import WhipError
from whip.web import experiments, pins, review, runs
from whip.web.access import AccessMiddleware
from whip.web.context import AppContext
from whip.web.indexing import index_in_background

_HOST = "127.0.0.1"
_SHUTDOWN_TIMEOUT_SECONDS = 5


def create_app(context: AppContext) -> Starlette:
    app = Starlette(
        routes=[*runs.ROUTES, *pins.ROUTES, *review.ROUTES, *experiments.ROUTES],
        middleware=[Middleware(AccessMiddleware, token=context.token)],
    )
    app.state.context = context
    return app


def serve_app(project: Project, port: int, on_listening: Callable[[str], None]) -> None:
    """Serve `project` on `port`, or on a free port if it is 0, until interrupted. `on_listening` gets the URL."""
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        message = f"cannot listen on {_HOST}:{port}: {error.strerror}"
        raise WhipError(message, "leave out --port to use a free port") from None
    with (
        listener,
        closing(AppContext(project, secrets.token_hex(16))) as context,
        index_in_background(context.services.store),
    ):
        config = uvicorn.Config(
            create_app(context),
            log_config=None,
            access_log=False,  # Every URL contains the token.
            proxy_headers=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        on_listening(f"http://{_HOST}:{listener.getsockname()[1]}{context.build_url('/')}")
        uvicorn.Server(config).run([listener])
