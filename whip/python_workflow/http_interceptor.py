"""Decides which HTTP requests of a workflow's body are captured."""

import sys
from typing import TYPE_CHECKING

from whip.effects.http.hooks import install_http_hooks
from whip.effects.http.protocols import HttpRequest, HttpResponse, Transport, detect_api
from whip.errors import BlockedError
from whip.python_workflow.io_guard import is_exempt_io, report_io

if TYPE_CHECKING:
    from whip.python_workflow.body import Body
    from whip.python_workflow.http_effects import HttpEffect


class BodyInterceptor:
    def __init__(self, body: Body) -> None:
        self.open_streams: set[HttpEffect] = set()
        self._body = body
        install_http_hooks()

    def should_capture(self, method: str, url: str) -> bool:
        if self._body.has_ended_live:
            return False
        return detect_api(method, url) is not None or not is_exempt_io(sys._getframe())

    async def send_request(self, request: HttpRequest, transport: Transport) -> HttpResponse:
        from whip.python_workflow.http_effects import HttpEffect

        return await HttpEffect(self._body, request, transport, self.open_streams).send_request()

    def check_client(self, client: str, hint: str, *, is_model_call: bool, may_report_usage: bool = False) -> None:
        """Report the use of `client`, an HTTP client that whip cannot intercept, as I/O outside a tool.

        Only the first execution of a live step may do such I/O; a re-execution raises `BlockedError`.
        """
        if self._body.on_io and (is_model_call or not is_exempt_io(sys._getframe())):
            if self._body.is_reexecuting:
                hint = hint if is_model_call else "move it into a function with @whip.tool"
                message = f"the workflow uses {client}, which whip cannot intercept"
                raise self._body.block_run(BlockedError(message, hint))
            report_io(self._body.on_io, f"uses {client}", sys._getframe())

    async def close_streams(self) -> None:
        """Log the streams that the body has left open. This suspends only on the body's own event loop."""
        for stream in list(self.open_streams):
            if not stream.subscription.is_on_foreign_loop:
                await stream.close()
