"""A temporary PgBouncer on loopback, in front of a `PostgresServer`."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

from tests.support.postgres import PASSWORD, find_free_port
from tests.support.project_fixture import wait_until


@contextmanager
def start_pgbouncer(server, url, *, pool_mode="transaction", pool_size=2):
    """Run PgBouncer in front of `server`, and yield `url` with the pooler's port."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "these tests need PgBouncer: install the `pgbouncer` package"
    port, users, config = find_free_port(), server.directory / "users.txt", server.directory / "pgbouncer.ini"
    users.write_text(f'"whip" "{PASSWORD}"\n')
    config.write_text(
        f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = scram-sha-256\nauth_file = {users}\npool_mode = {pool_mode}\ndefault_pool_size = {pool_size}\n"
    )
    with subprocess.Popen([program, "--quiet", config], user="nobody" if os.geteuid() == 0 else None) as process:
        try:
            wait_until(lambda: _is_listening(port), 10)
            yield url.replace(f":{server.port}/", f":{port}/")
        finally:
            process.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
