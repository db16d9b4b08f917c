"""Takes one measurement of one runtime in a separate process, and verifies the results and the step count."""

import sys
import time
from importlib import import_module
from pathlib import Path

import steps

LONG_FORKS = 5


def compute_expected(ticket):
    size = steps.words(ticket["body"])
    return steps.sign(steps.draft(ticket["id"], steps.priority(steps.topic(ticket["body"]), size)))


def time_work(work, expected, calls):
    steps.CALLS.clear()
    start_time = time.perf_counter()
    results = work()
    seconds = time.perf_counter() - start_time
    if sorted(results) != sorted(expected) or len(steps.CALLS) != calls:
        raise SystemExit(f"wrong results or step count: {len(steps.CALLS)} steps, expected {calls}; {results[:1]=}")
    return seconds


def take_measurement(driver, name, count):
    tickets = [steps.build_ticket(number) for number in range(count)]
    expected = [compute_expected(ticket) for ticket in tickets]
    if name == "process":
        ticket = steps.build_ticket(time.time_ns())
        return time_work(lambda: [driver.run(ticket)], [compute_expected(ticket)], 5)
    if name == "long":
        for number in range(LONG_FORKS):
            driver.record_long(count + number, f"long-{number}")
        times = [
            time_work(lambda n=n: [driver.fork_long(count + n, f"long-{n}")], [f"{count + n} is long. Thank you."], 2)
            for n in range(LONG_FORKS)
        ]
        return sorted(times)[LONG_FORKS // 2] * 1000
    if name == "forks":
        driver.record_runs(tickets)
        return count / time_work(driver.fork_all, expected, 2 * count)
    driver.run(steps.build_ticket("to warm up"))
    if name == "serial":
        return count / time_work(lambda: [driver.run(ticket) for ticket in tickets], expected, 5 * count)
    return count / time_work(lambda: driver.run_many(tickets), expected, 5 * count)


def main(runtime, name, directory, count):
    driver = import_module(f"benches.sides.on_{runtime}").Driver(Path(directory))
    try:
        value = take_measurement(driver, name, int(count))
    finally:
        driver.close()
    stored = sum(file.stat().st_size for file in driver.store.parent.glob(f"{driver.store.name}*") if file.is_file())
    print(value, stored)


if __name__ == "__main__":
    main(*sys.argv[1:])
