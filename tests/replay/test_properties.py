"""Replay properties of random programs with branches, fan-outs, children, timers and failures."""

import random

import pytest
from msgspec.structs import asdict

import whip
from whip.history.run_state import RunState

TOOLS = """
@whip.tool(repeatable=True)
async def think(n):
    await asyncio.sleep(n % 3 / 1000)
    if n % 7 == 0:
        raise ValueError(n)
    return (n * 31 + 7) % 1000

@whip.tool
def post(n):
    called("post")
    return n + 1
"""
SHARED = """
tool think(n int) -> int via python "tools:think"
tool post(n int) -> int via python "tools:post"
class Number { n int }
workflow Child {
  input given Number
  output result int
  rule go when Number as x => { then a <- call think(x.n)  then b <- call post(a)  complete result b }
}
"""
EFFECTS = (
    ("call think({n})", "v"),
    ("call post({n})", "v"),
    ("each i in [{n}, {n} + 1, {n}] limit 2 call think(i)", "v[0] + v[1] + v[2]"),
    ("invoke Child {{ given {{ n {n} }} }}", "v"),
    ("timer 2ms", "{n} + 2"),
)


def generate_program(rng):
    """Generate a program whose stage N reads earlier stages and records an `SN`. The result lists all stages."""
    stages = rng.randint(2, 5)
    lines = ["workflow Main { input start S0  output result int[]"]
    lines += [f"class S{stage} {{ n int }} class Go{stage} {{ n int }}" for stage in range(stages + 1)]
    for stage in range(1, stages + 1):
        a, b = rng.randrange(stage), rng.randrange(stage)
        effect, value = (text.format(n="g.n") for text in rng.choice(EFFECTS))
        consume = "done g" if rng.random() < 0.8 else ""
        lines += [
            f"rule arm{stage} when S{a} as a when S{b} as b => {{ record Go{stage} {{ n a.n + b.n + {stage} }} }}",
            f"rule stage{stage} when Go{stage} as g => {{ {consume}  {effect} as e",
            f"  after e succeeds {'as v' * ('timer' not in effect)} {{ record S{stage} {{ n {value} }} }}",
            f"  after e fails {{ record S{stage} {{ n {stage} }} }} }}",
            f'mark "m{stage}" after stage{stage}',
        ]
    clauses = " ".join(f"when S{stage} as s{stage}" for stage in range(stages + 1))
    numbers = ", ".join(f"s{stage}.n" for stage in range(stages + 1))
    return SHARED + "\n".join([*lines, f"rule finish {clauses} => {{ complete result [{numbers}] }} }}"])


SEEDS = [range(12), pytest.param(range(12, 300), marks=pytest.mark.slow)]


@pytest.mark.parametrize("seeds", SEEDS)
def test_unchanged_program_regenerates_recorded_result_for_every_pin(workspace, seeds):
    workspace.write_tools(TOOLS)
    for seed in seeds:
        rng = random.Random(seed)
        program = workspace.write_program(generate_program(rng), f"seed{seed}.whip")
        run = workspace.project.run(program, {"n": rng.randrange(100)}, root="Main")
        names = [workspace.project.pin(run.id, at=mark, name=f"{seed}-{mark}").scenario for mark in (None, *run.marks)]
        assert run.status == "completed"
        workspace.pop_call_counts()

        for from_start in (False, True):
            cases = workspace.project.suppose(names, program=program, root="Main", from_start=from_start).cases

            assert [(case.result, case.refires) for case in cases] == [(run.result, 0)] * len(names), f"seed {seed}"
        assert workspace.pop_call_counts() == {}


@pytest.mark.parametrize("seeds", SEEDS)
def test_folded_log_equals_driver_state(workspace, seeds, monkeypatch):
    async def capture_run_tree(self, loaded, trace):
        trees.extend(trace.list_runs())

    def get_public_fields(state):
        return {name: value for name, value in asdict(state).items() if not name.startswith("_")}

    trees = []
    workspace.write_tools(TOOLS)
    monkeypatch.setattr("whip.api.gauges.LiveScoring.score_run", capture_run_tree)
    with whip.Project(workspace.root) as project:
        for seed in seeds:
            run = project.run(workspace.write_program(generate_program(random.Random(seed))), {"n": seed}, root="Main")
            assert project.status(run.id) == run

        assert len(trees) > len(seeds)
        for tree in trees:
            assert get_public_fields(
                RunState.from_commits(project._services.store.log.read_commits(tree.run))
            ) == get_public_fields(tree.state)
