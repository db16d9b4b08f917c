"""A temporary PostgreSQL server on loopback, whose data directory is deleted on exit."""

import os
import shutil
import socket
import subprocess
import tempfile
from itertools import count
from pathlib import Path

PASSWORD = "Tr0ub4dor-in-the-url"


def _find_bin_directory():
    """Return the directory that contains `initdb`, which Debian does not put on PATH."""
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    if initdb := installed[-1] if installed else shutil.which("initdb"):
        return Path(initdb).parent
    raise RuntimeError("these tests need PostgreSQL's server programs: install the `postgresql` package")


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class PostgresServer:
    """A PostgreSQL server process. whip connects as an unprivileged role that owns its database."""

    def __init__(self, *, fsync=False):
        """Enable `fsync` for benchmarks only: tests crash the server, never the operating system."""
        self._fsync = fsync
        self.bin = _find_bin_directory()
        self.port = find_free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="whip-postgres-"))
        self._user = "nobody" if os.geteuid() == 0 else None  # The server refuses to run as root.
        self._numbers = count(1)

    def __enter__(self):
        try:
            if self._user:
                shutil.chown(self.directory, self._user)
            auth = ("--auth-local=trust", "--auth-host=scram-sha-256")
            self._run_program("initdb", "-D", "data", "-U", "admin", "-E", "UTF8", "--no-locale", "--no-sync", *auth)
            with (self.directory / "data/postgresql.conf").open("a") as settings:
                settings.write(f"listen_addresses = '127.0.0.1'\nport = {self.port}\n")
                settings.write(f"unix_socket_directories = '{self.directory}'\nfsync = {self._fsync}\n")
            self.start()
            self.execute_as_admin(f"CREATE ROLE whip LOGIN PASSWORD '{PASSWORD}'")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.is_running:
            self.stop("immediate")
        shutil.rmtree(self.directory)

    @property
    def is_running(self):
        return (self.directory / "data/postmaster.pid").exists()

    def start(self):
        self._run_program("pg_ctl", "start", "-D", "data", "-l", "server.log", "-w")

    def stop(self, mode="fast"):
        """Stop the server. `mode="immediate"` simulates a crash: the next start recovers from the write-ahead log."""
        self._run_program("pg_ctl", "stop", "-D", "data", "-m", mode, "-w")

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def create_database(self, options=""):
        """Create an empty database with the CREATE DATABASE `options`, and return its URL."""
        name = f"db{next(self._numbers)}"
        self.execute_as_admin(f"CREATE DATABASE {name} OWNER whip {options}")
        return f"postgresql://whip:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def drop_databases(self):
        for (name,) in self.execute_as_admin("SELECT datname FROM pg_database WHERE datname LIKE 'db%'"):
            self.execute_as_admin(f"DROP DATABASE {name} WITH (FORCE)")

    def execute_as_admin(self, sql, url="/postgres"):
        """Execute `sql` as the superuser in the database of `url`, and return any result rows."""
        import psycopg

        parameters = {"host": str(self.directory), "port": self.port, "dbname": url.rpartition("/")[2]}
        with psycopg.connect(user="admin", autocommit=True, **parameters) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def _run_program(self, program, *args):
        result = subprocess.run(
            [self.bin / program, *args],
            cwd=self.directory,
            user=self._user,
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode:
            log = self.directory / "server.log"
            log_tail = log.read_text()[-2000:] if log.exists() else ""
            raise RuntimeError(f"{program} failed:\n{result.stderr}\n{log_tail}")
