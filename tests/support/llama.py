"""A real llama-server on loopback. `.ci/llama` provides the server and a small model."""

import os
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.support.project_fixture import wait_until


class LlamaServer:
    def __init__(self, port, log):
        self.address, self._log, self._count = f"http://127.0.0.1:{port}", log, 0

    def is_up(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.address}/health", trust_env=False).is_success

    def count_new_requests(self):
        """Return the number of requests that the server has logged since the previous call."""
        previous_count, self._count = self._count, self._log.read_text(errors="replace").count("| processing task")
        return self._count - previous_count

    def format_toml(self, api, max_tokens, name="default", temperature=0):
        url = self.address + "/v1" * (api == "openai")
        return f"""
            [models.{name}]
            api = "{api}"
            model = "small"
            base_url = "{url}"
            max_tokens = {max_tokens}
            concurrency = 2
            price = 0
            temperature = {temperature}
        """


@contextmanager
def run_llama_server(log):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [os.environ["WHIP_LLAMA_SERVER"], "--model", os.environ["WHIP_LLAMA_MODEL"], "--offline"]
    # One thread: multiple threads spin-wait for each other, which is far slower on a loaded machine.
    command += ["--host", "127.0.0.1", "--port", str(port), "--ctx-size", "4096", "--parallel", "2", "--threads", "1"]
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            server = LlamaServer(port, log)
            wait_until(lambda: server.is_up() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield server
        finally:
            process.kill()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    if not {"WHIP_LLAMA_SERVER", "WHIP_LLAMA_MODEL"} <= os.environ.keys():
        pytest.fail("run these with `make test-llama`, or set WHIP_LLAMA_SERVER and WHIP_LLAMA_MODEL")
    with run_llama_server(tmp_path_factory.mktemp("llama") / "server.log") as server:
        yield server
