"""A loopback TCP proxy that counts round trips and injects disconnections."""

import select
import socket
import threading
from contextlib import suppress


class TcpProxy:
    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.round_trips = 0
        self.disconnect_count = 0
        self._scheduled_drop = None

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def schedule_disconnect(self, lose, after=0, then=lambda: None):
        """After `after` round trips, drop the next `lose` ("request" or "reply"), call `then` and disconnect."""
        self._scheduled_drop = (self.round_trips + after + 1, lose, then)

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._forward_data, args=(self._listener.accept()[0],), daemon=True).start()

    def _forward_data(self, client):
        with client, suppress(OSError), socket.create_connection(self._target) as server:
            last = "reply"
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 20)):
                    return
                kind = "request" if source is client else "reply"
                self.round_trips += (last, kind) == ("reply", "request")
                last = kind
                if self._scheduled_drop and self._scheduled_drop[:2] == (self.round_trips, kind):
                    callback, self._scheduled_drop = self._scheduled_drop[2], None
                    self.disconnect_count += 1
                    server.close()
                    callback()
                    return
                (server if source is client else client).sendall(data)
