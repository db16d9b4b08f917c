"""Compares the incremental matcher with a naive one that scans every fact combination after every commit."""

import random
from itertools import count, product

import pytest

CLASSES = ("A", "B", "C")
MAX_FIRINGS = 40


def generate_term(rng, triggers):
    """Return a random integer term as source text and as a function of the matched facts."""
    kind, number, field = rng.random(), rng.randrange(3), rng.choice("kv")
    if kind < 0.25 or not triggers:
        return str(number), lambda facts: number
    position = rng.randrange(triggers)
    if kind < 0.8:
        return f"x{position}.{field}", lambda facts: facts[position][field]
    return f"(2 - x{position}.{field})", lambda facts: 2 - facts[position][field]


def generate_condition(rng, triggers, depth=0):
    (left, first), (right, second) = generate_term(rng, triggers), generate_term(rng, triggers)
    name, field, kind = rng.choice(CLASSES), rng.choice("kv"), rng.randrange(9 if depth < 2 else 7)

    def filter_rows(facts, live, predicate):
        return [row for row in live if row["class"] == name and predicate(row[field], first(facts))]

    if kind < 2:
        return f"{left} == {right}", lambda facts, live: first(facts) == second(facts)
    if kind == 2:
        return f"{left} <= {right}", lambda facts, live: first(facts) <= second(facts)
    if kind == 3:
        return f"empty({name} where {field} == {left})", lambda facts, live: not filter_rows(facts, live, int.__eq__)
    if kind == 4:
        return f"exists({name} where {field} > {left})", lambda facts, live: bool(filter_rows(facts, live, int.__gt__))
    if kind == 5:
        text = f"count({name} where {field} == {left}) == {right}"
        return text, lambda facts, live: len(filter_rows(facts, live, int.__eq__)) == second(facts)
    if kind == 6:
        return (
            f"count({name}) > {right}",
            lambda facts, live: len(filter_rows(facts, live, lambda *_: True)) > second(facts),
        )
    (left_text, left_test), (right_text, right_test) = (
        generate_condition(rng, triggers, depth + 1),
        generate_condition(rng, triggers, depth + 1),
    )
    if kind == 7:
        return f"({left_text} and {right_text})", lambda *args: left_test(*args) and right_test(*args)
    return f"({left_text} or not ({right_text}))", lambda *args: left_test(*args) or not right_test(*args)


class RandomRule:
    def __init__(self, rng, name):
        self.name = name
        self.triggers = [rng.choice(CLASSES) for _ in range(rng.choice([1, 1, 2, 2, 3]))]
        width = len(self.triggers)
        self.guards = [
            generate_condition(rng, position + 1) if rng.random() < 0.7 else None for position in range(width)
        ]
        self.consumes = [position for position in range(width) if rng.random() < 0.4]
        record_range = range(rng.randrange(3))
        self.records = [
            (rng.choice(CLASSES), generate_term(rng, width), generate_term(rng, width)) for _ in record_range
        ]

    def format_source(self):
        clauses = [
            f"when {name} as x{position}" + (f" where {guard[0]}" if guard else "")
            for position, (name, guard) in enumerate(zip(self.triggers, self.guards, strict=True))
        ]
        body = [f"done x{position}" for position in self.consumes]
        body += [f"record {name} {{ k {k[0]}, v {v[0]} }}" for name, k, v in self.records]
        return f"rule {self.name} {' '.join(clauses)} => {{ {'  '.join(body)} }}"


def compute_naive_firings(rules, rows):
    live, ages, fired, firings = {}, count(), set(), []

    def record_fact(name, k, v):
        live.setdefault((name, k, v), {"class": name, "k": k, "v": v, "age": next(ages)})

    def find_match():
        for rule in rules:
            for facts in product(*([fact for fact in live.values() if fact["class"] == c] for c in rule.triggers)):
                firing = (rule.name, *(fact["age"] for fact in facts))
                if firing not in fired and all(guard[1](facts, live.values()) for guard in rule.guards if guard):
                    fired.add(firing)
                    return rule, facts
        return None

    for row in rows:
        record_fact(*row)
    while len(firings) < MAX_FIRINGS and (match := find_match()):
        rule, facts = match
        firings.append((rule.name, [(fact["k"], fact["v"]) for fact in facts]))
        for position in rule.consumes:
            live.pop((facts[position]["class"], facts[position]["k"], facts[position]["v"]), None)
        for name, k, v in rule.records:
            record_fact(name, k[1](facts), v[1](facts))
    return firings


def parse_logged_firings(log):
    facts = {e.data["fact"]: (e.data["value"]["k"], e.data["value"]["v"]) for e in log if e.type == "fact.recorded"}
    firings = [entry.data["firing"].split("@") for entry in log if entry.type == "rule.committed"]
    return [(rule, [facts[fact] for fact in joined.split("+")]) for rule, joined in firings]


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(120), pytest.param(range(120, 3000), marks=pytest.mark.slow)])
def test_incremental_matcher_agrees_with_naive_matcher(workspace, seeds):
    workspace.write("whip.toml", f"[limits]\ncommits = {MAX_FIRINGS}")
    total = 0
    for seed in seeds:
        rng = random.Random(seed)
        rules = [RandomRule(rng, f"r{index}") for index in range(rng.randint(1, 5))]
        rows = [(name, rng.randrange(3), rng.randrange(3)) for name in CLASSES for _ in range(3)]
        lines = ["@service workflow Random", *(f"class {name} {{ k int  v int }}" for name in CLASSES)]
        lines += [f"table t{index} as {name} [ {{ k {k}  v {v} }} ]" for index, (name, k, v) in enumerate(rows)]
        program = workspace.write_program(
            "\n".join(lines + [rule.format_source() for rule in rules]), f"seed{seed}.whip"
        )

        firings = parse_logged_firings(workspace.project.log(workspace.project.run(program).id))

        assert firings == compute_naive_firings(rules, rows), f"seed {seed}"
        total += len(firings)
    assert total > 5 * len(seeds)
