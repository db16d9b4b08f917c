import shutil
from pathlib import Path

import whip

PROJECT = Path(__file__).parent.parent / "project"


class Driver:
    suffix = ".whip"

    def __init__(self, directory):
        if not (directory / "whip.toml").exists():
            shutil.copytree(PROJECT, directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns("steps.py"))
            (directory / "whip.toml").touch()
        self.project = whip.Project(directory)
        self.store = directory / ".whip/store.db"

    def run(self, ticket):
        return self.project.run(f"ticket{self.suffix}", ticket).result

    def run_many(self, tickets):
        return [run.result for run in self.project.run_many(f"ticket{self.suffix}", tickets, concurrency=64)]

    def record_runs(self, tickets):
        self.run_many(tickets)
        self.project.pin_runs(name="case", at="assessed")

    def fork_all(self):
        """Regenerate and judge every pin, store the evidence, and return the results."""
        return [case.result for case in self.project.suppose(all=True, program=f"ticket{self.suffix}").cases]

    def record_long(self, steps, name):
        self.project.pin(self.project.run(f"long{self.suffix}", {"steps": steps}).id, at="reached", name=name)

    def fork_long(self, steps, name):
        return self.project.suppose([name], program=f"long{self.suffix}").cases[0].result

    def close(self):
        self.project.close()
