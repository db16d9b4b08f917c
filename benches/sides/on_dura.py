from concurrent.futures import ThreadPoolExecutor

import steps
from dura import DurableEngine


class Driver:
    """Each call starts a task, then claims and executes one as dura's own workers do, without their polling delay."""

    def __init__(self, directory):
        self.store = directory / "dura.db"
        self.engine = DurableEngine(self.store)  # WAL, and SQLite's default of synchronous=FULL.

    def run(self, ticket):
        self.engine.spawn_task(name="ticket", params=ticket)
        while not (task := self.engine.claim_task(worker_id="bench")):  # It reads the clock before it has the lock.
            pass

        def run_step(function, *arguments):
            return self.engine.checkpoint(
                task_id=task.task_id, step_name=function.__name__, fn=lambda: function(*arguments)
            )

        size, topic = run_step(steps.words, task.params["body"]), run_step(steps.topic, task.params["body"])
        text = run_step(steps.draft, task.params["id"], run_step(steps.priority, topic, size))
        result = run_step(steps.sign, text)
        self.engine.complete_run(run_id=task.run_id, result=result)
        return result

    def run_many(self, tickets):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(self.run, tickets))

    def close(self):
        self.engine.close()
