from tests.support.stores import _session_server, address, server  # noqa: F401
