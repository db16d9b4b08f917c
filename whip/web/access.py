"""Rejects the requests that do not come from the app's own pages."""

import re
from secrets import compare_digest

from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

# Any port is allowed, because an SSH tunnel may change it. DNS rebinding needs another host name.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")


class AccessMiddleware:
    """Responds with 403 unless a request has a loopback Host, this app's Origin (if any) and the `token` parameter.

    The token is not a cookie, because a browser would also send that to every other local server.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reason = self._find_refusal_reason(Request(scope))
        await (PlainTextResponse(reason, 403) if reason else self._app)(scope, receive, send)

    def _find_refusal_reason(self, request: Request) -> str | None:
        host = request.headers.get("host", "")
        if not _LOOPBACK_HOST.fullmatch(host):
            return "The Host header must be 127.0.0.1 or localhost."
        if request.headers.get("origin") not in (None, f"http://{host}"):
            return "The Origin header must be that of this app."
        if not compare_digest(request.query_params.get("token", "").encode(), self._token.encode()):
            return "The token is missing or has expired. Open the URL that `whip ui` printed when it last started."
        return None
