"""Measures the time that whip and DBOS add to each model call of a Pydantic AI agent, with its tool calls logged too.

Each runtime's process alternates between the wrapped agent and a plain one, against a loopback server with no delay.
"""

import asyncio
import json
import os
import shutil
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from pathlib import Path
from statistics import median

from benches.common import ROOT, create_temp_directory, get_peers_python, print_table, run_process

CALLS_PER_RUN, RUN_COUNT, WARM_UP_COUNT, REPEATS = 5, 60, 10, 3
ANSWER = "All four have shipped."


class ModelHandler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        turn = 1 + sum(message["role"] == "tool" for message in request["messages"])
        function = {"name": "get_order", "arguments": json.dumps({"number": turn})}
        message, reason = (
            {"tool_calls": [{"id": f"call_{turn}", "type": "function", "function": function}]},
            "tool_calls",
        )
        if turn == CALLS_PER_RUN:
            message, reason = {"content": ANSWER}, "stop"
        choice = {"index": 0, "finish_reason": reason, "message": {"role": "assistant", **message}}
        usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
        completion = {"id": "c", "object": "chat.completion", "created": 1, "model": request["model"]}
        body = json.dumps(completion | {"choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


async def time_runs(runtime):
    """Print the median milliseconds per model call of the plain agent and of the wrapped one."""
    from support_agent import create_agent, get_order

    sys.path.insert(0, str(Path.cwd()))
    agent, wrapped = create_agent(get_order), import_module(f"agent_on_{runtime}").answer

    async def answer(question):
        return (await agent.run(question)).output

    times = {answer: [], wrapped: []}
    for index in range(WARM_UP_COUNT + RUN_COUNT):
        for function, samples in times.items():
            start_time = time.perf_counter()
            if await function(f"Where are the orders of customer {index}?") != ANSWER:
                raise SystemExit("the agent gave the wrong answer")
            samples.append((time.perf_counter() - start_time) / CALLS_PER_RUN * 1000)
    print(*(median(samples[WARM_UP_COUNT:]) for samples in times.values()), flush=True)


def measure_runtime(runtime):
    with create_temp_directory() as directory:
        shutil.copy(ROOT / f"benches/sides/agent_on_{runtime}.py", directory)
        Path(directory, "whip.toml").touch()
        python = sys.executable if runtime == "whip" else get_peers_python()
        output = run_process([python, "-m", "benches.agent_overhead", runtime], directory).out
    plain, wrapped = map(float, output.split()[-2:])
    return plain, wrapped - plain


def main():
    with ThreadingHTTPServer(("127.0.0.1", 0), ModelHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ["BENCH_MODEL_URL"] = f"http://127.0.0.1:{server.server_port}/v1"
        rounds = [{runtime: measure_runtime(runtime) for runtime in ("whip", "dbos")} for _ in range(REPEATS)]
        server.shutdown()
    rows = [(name, *(median(sample[name][index] for sample in rounds) for index in (0, 1))) for name in rounds[0]]
    print_table(("Per model call", "Plain agent, ms", "Added, ms"), rows)


if __name__ == "__main__":
    asyncio.run(time_runs(sys.argv[1])) if sys.argv[1:] else main()
