"""Shared benchmark helpers: the peers' virtual environment, temporary directories, timed processes and tables."""

import os
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".cache"
WHIP = str(Path(sys.executable).with_name("whip"))
NO_TELEMETRY = {
    "BURR_TELEMETRY_ENABLED": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


class ProcessResult(NamedTuple):
    out: str
    seconds: float
    megabytes: float
    cpu_seconds: float


@cache
def get_peers_python():
    """Install the peer runtimes, with bytecode, in a separate virtual environment and return its interpreter."""
    python, uv = CACHE / "peers/bin/python", Path(sys.executable).with_name("uv")
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", CACHE / "peers"], check=True)
    install = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python]
    subprocess.run([*install, "--requirements", ROOT / "benches/peers.txt"], check=True)
    return str(python)


def create_temp_directory():
    """Create a temporary directory in the checkout. The system's may be a tmpfs, where fsync is free."""
    CACHE.mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(dir=CACHE)


def run_process(command, directory, exit_codes=(0,)):
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "benches/project")])}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start_time = time.perf_counter()
        child = subprocess.Popen(
            list(map(str, command)), cwd=directory, stdout=out, stderr=err, env=os.environ | NO_TELEMETRY | paths
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start_time
        child.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        if child.returncode not in exit_codes:
            raise SystemExit(f"{command} exited with {child.returncode}:\n{err.read()[-3000:]}")
        megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return ProcessResult(out.read(), seconds, megabytes, usage.ru_utime + usage.ru_stime)


def format_number(number):
    if number is None:
        return ""
    return format(number, ",.0f" if number >= 20 else ".2g" if number < 1 else ".1f")


def print_table(header, rows):
    print(f"\n| {' | '.join(header)} |\n|{' --- |' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(cell if isinstance(cell, str) else format_number(cell) for cell in row)} |", flush=True)
