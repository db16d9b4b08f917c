import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import steps
from dbos import DBOS, SetWorkflowID

words, topic, priority, draft, sign, tick = (
    DBOS.step()(step) for step in (steps.words, steps.topic, steps.priority, steps.draft, steps.sign, steps.tick)
)


@DBOS.workflow()
def ticketing(ticket):
    size = words(ticket["body"])
    return sign(draft(ticket["id"], priority(topic(ticket["body"]), size)))


@DBOS.workflow()
def long(goal):
    n = 0
    while n < goal:
        n = tick(n)
    return sign(draft(n, "long"))


class Driver:
    def __init__(self, directory):
        self.store = directory / "dbos.db"
        with closing(sqlite3.connect(self.store)) as connection:
            connection.execute("PRAGMA journal_mode=WAL")
            # DBOS does not set `synchronous`, so its connections use the default that is checked here.
            if connection.execute("PRAGMA synchronous").fetchone() != (2,):
                raise SystemExit("this SQLite does not default to synchronous=FULL")
        config = {"name": "bench", "system_database_url": f"sqlite:///{self.store}", "log_level": "ERROR"}
        DBOS(config=config | {"run_admin_server": False, "enable_otlp": False})
        DBOS.launch()

    def _open_queue(self):
        """Register a fast queue for forks. The default queue's 1 s polling interval would dominate the timing."""
        DBOS.register_queue("forks", polling_interval_sec=0.01)
        time.sleep(1.5)  # Until its poller has been started.

    def run(self, ticket):
        with SetWorkflowID(ticket["id"]):
            return ticketing(ticket)

    def run_many(self, tickets):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(self.run, tickets))

    def record_runs(self, tickets):
        self._recorded = [ticket["id"] for ticket in tickets]
        self.run_many(tickets)
        self._open_queue()

    def fork_all(self):
        handles = [DBOS.fork_workflow(name, 4, queue_name="forks") for name in self._recorded]
        return [handle.get_result(polling_interval_sec=0.005) for handle in handles]

    def record_long(self, steps, name):
        with SetWorkflowID(name):
            long(steps)
        self._open_queue()

    def fork_long(self, steps, name):
        return DBOS.fork_workflow(name, steps + 1, queue_name="forks").get_result(polling_interval_sec=0.005)

    def close(self):
        DBOS.destroy()
