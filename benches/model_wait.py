"""1,000 cases that each wait 200 ms on a loopback model, 100 at a time. The ideal is 2 s.

The server is a separate process. Each repeat reopens the project, so timings include connecting but not importing.
"""

import multiprocessing
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import whip
from benches.common import create_temp_directory, print_table
from tests.support.model_server import ModelServer

CASES, CONCURRENCY, DELAY_SECONDS, REPEATS = 1000, 100, 0.2, 5
IDEAL = CASES / CONCURRENCY * DELAY_SECONDS

PROGRAM = """
workflow Triage(ticket: Ticket) -> Verdict

class Ticket  { id int  text string }
class Cleaned { id int  text string }
class Verdict { priority "urgent" | "routine"  reason string }

coerce classify(text string) -> Verdict "WORDING: {{ text }}"

rule clean when Ticket as t => { done t -> record Cleaned from t { } }
mark "cleaned" after clean

rule triage when Cleaned as c => {
  then verdict <- coerce classify(c.text)
  complete result { priority verdict.priority  reason verdict.reason }
}

gauge urgent { judge via expr result.priority == "urgent" }
"""
TICKETS = [{"id": number, "text": f"Ticket {number}. " + "The site is down. " * 16} for number in range(CASES)]


def serve_model(pipe):
    with ModelServer(delay=DELAY_SECONDS) as server:
        pipe.send({api: server.format_toml(api=api, model="gpt-6-luna") for api in ("openai", "anthropic")})
        while pipe.recv():
            pipe.send((len(server.requests), server.max_in_flight))
            server.requests.clear()


@contextmanager
def start_model_server():
    context = multiprocessing.get_context("spawn")
    parent_pipe, child_pipe = context.Pipe()
    server = context.Process(target=serve_model, args=(child_pipe,))
    server.start()
    try:
        yield parent_pipe
    finally:
        parent_pipe.send(False)
        server.join()


def run_tickets(project):
    return project.run_many("triage.whip", TICKETS, concurrency=CONCURRENCY)


def suppose_pins(project):
    return project.suppose(all=True, program="triage.whip", concurrency=CONCURRENCY).cases


def time_work(work, directory, server):
    """Return the wall and CPU seconds of `work`. A unique prompt prevents reuse of stored responses."""
    (directory / "triage.whip").write_text(PROGRAM.replace("WORDING", f"Classify, take {time.time_ns()}"))
    start_time, start_cpu = time.perf_counter(), time.process_time()
    with whip.Project(directory) as project:
        cases = work(project)
        durations = time.perf_counter() - start_time, time.process_time() - start_cpu
    server.send(True)
    requests, most_at_once = server.recv()  # On a slow processor, the first answer comes before all have been sent.
    if requests != CASES or most_at_once > CONCURRENCY:
        raise SystemExit(f"expected {CASES} requests, at most {CONCURRENCY} at once; got {requests}, {most_at_once}")
    assert [case.result["priority"] for case in cases] == ["urgent"] * CASES
    return durations


def main():
    rows = []
    with start_model_server() as server:
        for api, toml in server.recv().items():
            with create_temp_directory() as name:
                directory = Path(name)
                (directory / "whip.toml").write_text(toml)
                time_work(run_tickets, directory, server)
                with whip.Project(directory) as project:
                    project.pin_runs(name="case", at="cleaned")
                time_work(suppose_pins, directory, server)
                for command, work in (("suppose", suppose_pins), ("run", run_tickets)):
                    seconds, cpu = map(
                        median, zip(*[time_work(work, directory, server) for _ in range(REPEATS)], strict=True)
                    )
                    rows.append([f"`{command}`, {api}", f"{seconds:.2f}", f"{seconds / IDEAL:.2f}x", f"{cpu:.2f}"])
    print_table([f"{CASES:,} cases that wait on a model", "Seconds", "Of the ideal", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
