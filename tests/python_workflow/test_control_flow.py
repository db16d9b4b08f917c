"""Ordinary Python in a workflow's body, live and in regeneration."""

import pytest


def run_and_regenerate(workspace, input=None):
    """Run `app.py`, pin it at the mark `end`, and return its result after checking that a regeneration has the same."""
    run = workspace.project.run("app.py", input)
    assert run.status == "completed", run.reason
    assert workspace.project.pin(run.id, at="end", name="case").warnings == ()
    workspace.pop_call_counts()

    (case,) = workspace.project.suppose("case").cases

    assert (case.mode, case.status, case.result) == ("prefix-replay", "completed", run.result)
    assert workspace.calls == []
    return run.result


@pytest.mark.parametrize("run_count", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_gather_with_random_delays_regenerates_recorded_order(workspace, write_app, run_count):
    write_app("""
        @whip.tool(repeatable=True)
        async def fetch(key: int) -> int:
            await asyncio.sleep(random.random() / 100)
            return random.randrange(1000)

        @whip.workflow
        async def collect(number: int) -> list[int]:
            order = []
            async def follow(key):
                await asyncio.sleep(random.random() / 100)
                order.append(await fetch(key))
                order.append(await fetch(len(order)))
            await asyncio.gather(*map(follow, range(4)))
            whip.mark("end")
            return order
    """)
    runs = workspace.project.run_many("app.py", list(range(run_count)))
    for number, run in enumerate(runs):
        workspace.project.pin(run.id, at="end", name=f"case-{number:03}")

    cases = workspace.project.suppose(all=True).cases

    assert [(case.mode, case.result) for case in cases] == [("prefix-replay", run.result) for run in runs]


def test_replayed_values_keep_types_and_key_order(workspace, write_app):
    write_app("""
        import collections, decimal, enum, msgspec, pathlib, pydantic, typing, uuid
        class Color(enum.Enum):
            RED = "red"
        class Point(typing.NamedTuple):
            x: int
        class Model(pydantic.BaseModel):
            when: datetime
            anything: typing.Any
        class Row(msgspec.Struct):
            tags: set[str]
        @dataclass(frozen=True, slots=True)
        class Box:
            item: object
        class Plain:
            def __init__(self): self.size = 2
            def __repr__(self): return f"Plain({self.size})"

        @whip.tool(repeatable=True)
        def load():
            return {
                "z": (1, [2.0, None]), 3: Color.RED, "3": Point(1), (1, 2): b"\\x00", "nan": float("inf"), "big": 2**70,
                "model": Model(when=datetime(2020, 1, 2), anything=Box(decimal.Decimal("1.10"))), "row": Row({"a"}),
                "id": uuid.UUID(int=5), "path": pathlib.Path("a/b"), "counts": collections.Counter("aab"), "a": Plain(),
            }

        @whip.workflow
        def describe() -> str:
            value = load()
            whip.mark("end")
            return repr(value)
    """)

    assert "Model(when=datetime.datetime(2020, 1, 2, 0, 0), anything=Box(" in run_and_regenerate(workspace)


def test_replayed_exception_takes_same_except_branch(workspace, write_app):
    write_app("""
        import httpx, json, pydantic
        class Declined(LookupError):
            def __init__(self, *, code):
                super().__init__(f"declined with {code}")
                self.code = code

        @whip.tool(repeatable=True)
        async def fail(kind: str) -> int:
            if kind == "own": raise Declined(code=51)
            if kind == "file": open("/nonexistent/file")
            if kind == "json": json.loads("{")
            if kind == "pydantic": pydantic.TypeAdapter(int).validate_python("x")
            httpx.Response(404, request=httpx.Request("GET", "http://127.0.0.1/")).raise_for_status()

        @whip.workflow
        async def handle() -> list:
            seen = []
            for kind in ("own", "file", "json", "pydantic", "http"):
                try:
                    await fail(kind)
                except Declined as error:
                    seen.append([error.code, str(error)])
                except FileNotFoundError as error:
                    seen.append([error.errno, str(error)])
                except json.JSONDecodeError as error:
                    seen.append([error.pos, str(error)])
                except pydantic.ValidationError as error:
                    seen.append([error.error_count(), str(error)])
                except httpx.HTTPStatusError as error:
                    seen.append([error.response.status_code, str(error)])
            whip.mark("end")
            return seen
    """)

    assert [entry[0] for entry in run_and_regenerate(workspace)] == [51, 2, 1, 1, 404]


def test_timeout_and_task_group_replay(workspace, write_app):
    write_app("""
        @whip.tool(repeatable=True)
        async def wait(seconds: float) -> float:
            called("wait", seconds)
            await asyncio.sleep(seconds)
            if seconds == 0.01: raise ValueError("failed")
            return seconds

        @whip.workflow
        async def race() -> list:
            seen = []
            try:
                async with asyncio.timeout(0.05):
                    seen.append(await wait(30))
            except TimeoutError:
                seen.append("timeout")
            async with asyncio.timeout(30):
                seen.append(await wait(0))
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(wait(31))
                    group.create_task(wait(0.01))
            except* ValueError:
                seen.append("group")
            whip.mark("end")
            return seen
    """)

    assert run_and_regenerate(workspace) == ["timeout", 0, "group"]


def test_child_workflows_return_typed_results_and_exceptions(workspace, write_app):
    write_app("""
        @dataclass
        class Total:
            amount: int

        @whip.tool(repeatable=True)
        def double(number: int) -> int:
            called("double", number)
            return 2 * number

        @whip.workflow
        async def child(total: Total) -> Total:
            if total.amount < 0:
                raise KeyError(total.amount)
            return Total(double(total.amount))

        @whip.workflow
        async def parent() -> list:
            results = await asyncio.gather(*(child(Total(n)) for n in (1, 2, -1)), return_exceptions=True)
            whip.mark("end")
            return [repr(result) for result in results]
    """)

    assert run_and_regenerate(workspace) == ["Total(amount=2)", "Total(amount=4)", "KeyError(-1)"]


def test_sync_body_calls_tools_from_threads_and_its_own_loop(workspace, write_app):
    write_app("""
        from concurrent.futures import ThreadPoolExecutor

        @whip.tool(repeatable=True)
        def draw(key: int) -> float:
            called("draw", key)
            return random.random()

        @whip.tool(repeatable=True)
        async def draw_async(key: int) -> float:
            called("draw_async", key)
            return random.random()

        @whip.workflow
        def fan_out() -> list[float]:
            async def gather_draws():
                return await asyncio.gather(*map(draw_async, range(3)))
            with ThreadPoolExecutor(3) as pool:
                values = list(pool.map(draw, range(6)))
            values += asyncio.run(gather_draws())
            whip.mark("end")
            return values
    """)

    assert len(set(run_and_regenerate(workspace))) == 9


def test_time_and_random_values_are_recorded(workspace, write_app):
    write_app("""
        @whip.workflow
        async def stamp() -> list:
            start = whip.now()
            await whip.sleep(0.02)
            whip.mark("end")
            return [(whip.now() - start).total_seconds(), str(whip.uuid4()), str(whip.uuid4()), whip.random()]
    """)

    elapsed, first, second, number = run_and_regenerate(workspace)

    assert elapsed >= 0.02 and first != second and 0 <= number < 1
    assert workspace.project.run("app.py").result[1] != first


def test_methods_closures_generators_and_context_are_tools(workspace, write_app):
    write_app("""
        class Index:
            @whip.tool(repeatable=True)
            def search(self, query: str, *, limit: int = 2):
                called("search", query)
                yield from [query] * limit

        @whip.tool
        async def stream(ctx: whip.Context):
            called("stream")
            yield len(ctx.idempotency_key)

        @whip.workflow
        async def combine() -> list:
            @whip.tool(repeatable=True)
            async def add_one(number):
                called("add_one")
                return number + 1
            values = [*Index().search("a"), *[item async for item in stream()], await add_one(1)]
            whip.mark("end")
            return values
    """)

    assert run_and_regenerate(workspace) == ["a", "a", 32, 2]


def test_defaults_apply_to_omitted_inputs(workspace, write_app):
    write_app("""
        @dataclass
        class Options:
            name: str
            size: int = 3
            limit: int | None = 5

        @whip.workflow
        def echo(options: Options, repeat: int = 2, tag: str | None = "t") -> list:
            whip.mark("end")
            return [options.size, options.limit, repeat, tag]
    """)

    assert run_and_regenerate(workspace, {"options": {"name": "a"}}) == [3, 5, 2, "t"]
    assert workspace.project.run("app.py", {"options": {"name": "a", "limit": None}, "tag": None}).result == [
        3,
        None,
        2,
        None,
    ]


def test_endless_tool_loop_fails_at_limit(workspace, write_app):
    workspace.write("whip.toml", "[limits]\ncommits = 20\n")
    write_app("""
        @whip.tool(repeatable=True)
        async def poll() -> bool:
            return False

        @whip.workflow
        async def spin() -> None:
            while not await poll():
                pass
    """)

    run = workspace.project.run("app.py")

    assert (run.status, run.failure_kind) == ("failed", "loop")


def test_uncaught_exception_fails_run_with_its_line(workspace, write_app):
    write_app("""
        @whip.workflow
        def divide(number: int) -> float:
            return 1 / number
    """)

    run = workspace.project.run("app.py", 0)

    assert (run.status, run.reason) == ("failed", "app.py:11: ZeroDivisionError: division by zero")
