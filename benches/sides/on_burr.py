import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import steps
from burr.core import ApplicationBuilder, State, action, default, expr
from burr.core.graph import GraphBuilder
from burr.core.persistence import SQLitePersister


@action(reads=["body"], writes=["words"])
def words(state: State) -> State:
    return state.update(words=steps.words(state["body"]))


@action(reads=["body"], writes=["topic"])
def topic(state: State) -> State:
    return state.update(topic=steps.topic(state["body"]))


@action(reads=["topic", "words"], writes=["priority"])
def priority(state: State) -> State:
    return state.update(priority=steps.priority(state["topic"], state["words"]))


@action(reads=["id", "priority"], writes=["text"])
def draft(state: State) -> State:
    return state.update(text=steps.draft(state["id"], state["priority"]))


@action(reads=["text"], writes=["result"])
def sign(state: State) -> State:
    return state.update(result=steps.sign(state["text"]))


@action(reads=["id"], writes=["id"])
def tick(state: State) -> State:
    return state.update(id=steps.tick(state["id"]))


TICKET = (
    GraphBuilder()
    .with_actions(words, topic, priority, draft, sign)
    .with_transitions(("words", "topic"), ("topic", "priority"), ("priority", "draft"), ("draft", "sign"))
    .build()
)
LONG = (
    GraphBuilder()
    .with_actions(tick, draft, sign)
    .with_transitions(("tick", "tick", expr("id < goal")), ("tick", "draft", default), ("draft", "sign"))
    .build()
)


class Driver:
    def __init__(self, directory):
        self.store = directory / "burr.db"
        self._local = threading.local()
        self._connections = []
        self._get_persister().initialize()

    def _get_persister(self):
        if not hasattr(self._local, "persister"):
            connection = sqlite3.connect(self.store, 60, check_same_thread=False)
            connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL")
            self._connections.append(connection)
            self._local.persister = SQLitePersister(str(self.store), connection=connection)
        return self._local.persister

    def _run_application(self, builder, name):
        application = builder.with_identifiers(app_id=name).with_state_persister(self._get_persister()).build()
        return application.run(halt_after=["sign"])[2]["result"]

    def _fork_run(self, graph, name, done):
        builder = ApplicationBuilder().with_graph(graph)
        builder.initialize_from(self._get_persister(), True, {}, "draft", name, fork_from_sequence_id=done - 1)
        return self._run_application(builder, f"fork of {name}")

    def run(self, ticket):
        builder = ApplicationBuilder().with_graph(TICKET).with_state(**ticket).with_entrypoint("words")
        return self._run_application(builder, ticket["id"])

    def run_many(self, tickets):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(self.run, tickets))

    def record_runs(self, tickets):
        self._recorded = [ticket["id"] for ticket in tickets]
        self.run_many(tickets)

    def fork_all(self):
        return [self._fork_run(TICKET, name, 3) for name in self._recorded]

    def record_long(self, steps, name):
        builder = ApplicationBuilder().with_graph(LONG).with_state(id=0, goal=steps, priority="long")
        self._run_application(builder.with_entrypoint("tick"), name)

    def fork_long(self, steps, name):
        return self._fork_run(LONG, name, steps)

    def close(self):
        for connection in self._connections:
            connection.close()
