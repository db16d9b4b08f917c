import os
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS

from benches.sides import on_dbos


class Driver(on_dbos.Driver):
    def __init__(self, directory):
        self.store = directory / "none"
        config = {"name": "bench", "system_database_url": os.environ["BENCH_DATABASE"], "log_level": "ERROR"}
        DBOS(config=config | {"run_admin_server": False, "enable_otlp": False})
        DBOS.launch()

    def run_many(self, tickets):
        with ThreadPoolExecutor(int(os.environ["BENCH_THREADS"])) as pool:
            return list(pool.map(self.run, tickets))
