import sqlite3
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import steps
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph


class Ticket(TypedDict, total=False):
    id: str
    body: str
    words: int
    topic: str
    priority: str
    text: str
    result: str


NODES = [
    ("words", lambda state: {"words": steps.words(state["body"])}),
    ("topic", lambda state: {"topic": steps.topic(state["body"])}),
    ("priority", lambda state: {"priority": steps.priority(state["topic"], state["words"])}),
    ("draft", lambda state: {"text": steps.draft(state["id"], state["priority"])}),
    ("sign", lambda state: {"result": steps.sign(state["text"])}),
]


class Driver:
    def __init__(self, directory):
        self.store = directory / "langgraph.db"
        self._connection = sqlite3.connect(self.store, 60, check_same_thread=False)
        self._connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL")
        graph = StateGraph(Ticket).add_sequence(NODES).add_edge(START, "words")
        self._graph = graph.compile(checkpointer=SqliteSaver(self._connection))

    def run(self, ticket):
        return self._graph.invoke(ticket, _get_thread_config(ticket), durability="sync")["result"]

    def run_many(self, tickets):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(self.run, tickets))

    def record_runs(self, tickets):
        self.run_many(tickets)
        histories = (self._graph.get_state_history(_get_thread_config(ticket)) for ticket in tickets)
        self._cuts = [next(state.config for state in history if state.next == ("draft",)) for history in histories]

    def fork_all(self):
        return [self._graph.invoke(None, cut, durability="sync")["result"] for cut in self._cuts]

    def close(self):
        self._connection.close()


def _get_thread_config(ticket):
    return {"configurable": {"thread_id": ticket["id"]}}
