"""Bidirectional RPC between two whip processes, as JSON lines over a private socket pair."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from typing import Any, Self, get_type_hints

import msgspec
from msgspec import Raw, Struct

from whip.errors import BlockedError, Outage, Paused, WhipError

_MAX_MESSAGE_BYTES = 1 << 32
_ERRORS: tuple[type[WhipError], ...] = (Paused, BlockedError, Outage, WhipError)


class _RpcRequest(Struct, tag=True):
    call_id: int
    method: str
    arguments: list[Raw]


class _RpcResponse(Struct, tag=True):
    call_id: int
    value: Raw


class _RpcFailure(Struct, tag=True):
    call_id: int
    error_index: int
    message: str
    hint: str | None


class ConnectionClosedError(WhipError):
    pass


class RpcConnection:
    """Dispatches calls to `handlers` by name, decoding arguments by annotation and re-raising errors at the caller."""

    def __init__(self, sock: socket.socket, *handlers: Callable[..., Awaitable[object]]) -> None:
        self._socket = sock
        self._handlers = {handler.__name__: handler for handler in handlers}
        self._call_ids = count()
        self._pending: dict[int, asyncio.Future[Raw]] = {}
        self._handler_tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        reader, self._writer = await asyncio.open_connection(sock=self._socket, limit=_MAX_MESSAGE_BYTES)
        self.reader_task = asyncio.create_task(self._read_messages(reader))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._writer.close()
        for task in (self.reader_task, *self._handler_tasks):
            task.cancel()
        await asyncio.wait((self.reader_task, *self._handler_tasks))

    async def call_method[T](self, returns: type[T], method: str, *arguments: object) -> T:
        if self.reader_task.done():
            raise ConnectionClosedError("its process has ended")
        call_id = next(self._call_ids)
        response = self._pending[call_id] = asyncio.get_running_loop().create_future()
        self._send_message(_RpcRequest(call_id, method, [Raw(msgspec.json.encode(argument)) for argument in arguments]))
        return msgspec.json.decode(await response, type=returns)

    def send_notification(self, method: str, *arguments: object) -> None:
        """Call `method` without waiting for the response."""
        self._send_message(
            _RpcRequest(next(self._call_ids), method, [Raw(msgspec.json.encode(argument)) for argument in arguments])
        )

    def _send_message(self, message: _RpcRequest | _RpcResponse | _RpcFailure) -> None:
        if not self._writer.is_closing():
            self._writer.write(msgspec.json.encode(message) + b"\n")

    async def _read_messages(self, reader: asyncio.StreamReader) -> None:
        decode = msgspec.json.Decoder(_RpcRequest | _RpcResponse | _RpcFailure).decode
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                self._dispatch_message(decode(await reader.readuntil()))
        for response in self._pending.values():
            if not response.done():
                response.set_exception(ConnectionClosedError("its process has ended"))

    def _dispatch_message(self, message: _RpcRequest | _RpcResponse | _RpcFailure) -> None:
        if isinstance(message, _RpcRequest):
            task = asyncio.create_task(self._handle_request(message))
            self._handler_tasks.add(task)
            task.add_done_callback(self._handler_tasks.discard)
        elif (response := self._pending.pop(message.call_id, None)) and not response.done():
            if isinstance(message, _RpcResponse):
                response.set_result(message.value)
            else:
                response.set_exception(_ERRORS[message.error_index](message.message, message.hint))

    async def _handle_request(self, call: _RpcRequest) -> None:
        handler = self._handlers[call.method]
        try:
            types: list[Any] = list(get_type_hints(handler).values())
            arguments = (msgspec.json.decode(raw, type=kind) for raw, kind in zip(call.arguments, types, strict=False))
            self._send_message(_RpcResponse(call.call_id, Raw(msgspec.json.encode(await handler(*arguments)))))
        except Exception as raised:  # Without a response, the caller would wait forever.
            error = raised if isinstance(raised, WhipError) else Outage(f"{type(raised).__name__}: {raised}")
            kind = next(index for index, error_type in enumerate(_ERRORS) if isinstance(error, error_type))
            self._send_message(
                _RpcFailure(call.call_id, kind, error.message.encode(errors="replace").decode(), error.hint)
            )
