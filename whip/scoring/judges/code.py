"""Judges that run users' code: a Python function or a command."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from typing import Any

import msgspec

from whip.config.redaction import redact_text
from whip.decorators import is_judge
from whip.effects.budget import Budget
from whip.effects.call import Call
from whip.effects.http.call_scope import CapturingScope
from whip.effects.model.errors import ProviderOutage
from whip.effects.outages import is_outage
from whip.errors import BlockedError, Paused, WhipError
from whip.history.effects import EffectRequest
from whip.loader.dependencies.read_tracking import CallReads
from whip.loader.program_loader import LoadedProgram
from whip.program import spec
from whip.schema.types import ANY, Json
from whip.scoring.judge_input import JudgeInput
from whip.scoring.judge_record import CONVERSATION_FIELDS, LazyRecord, build_conversation_fields
from whip.scoring.judges.base import Judge, convert_outcome, format_error
from whip.scoring.label_access import find_missing_label, list_required_labels
from whip.scoring.readings import Reading, build_error_reading, parse_answer

_MAX_JSON_COPIED_ENTRIES = 64


JUDGE_TIMEOUT_SECONDS = 600


_TIMED_OUT = build_error_reading(f"the judge gave no answer in {JUDGE_TIMEOUT_SECONDS} s")


def identify_code_judge(declared: spec.PythonJudge | spec.ExecJudge, loaded: LoadedProgram) -> object:
    """Return the `identity` of a Python or command judge, without running any of its code."""
    if isinstance(declared, spec.ExecJudge):
        return loaded.hash_command(declared.argv)
    return declared.python.partition(":")[2] if declared.is_in_program else declared.python, loaded.hash_code(
        declared.python
    )


class RecordJudge(Judge):
    """A judge that runs user code. It needs only the run's JSON record, so a remote worker can run it."""

    _loaded: LoadedProgram

    def build_record(self, judge_input: JudgeInput, inputs: dict[str, Json]) -> dict[str, Json]:
        """Return the whole record, for another process."""
        return judge_input.build_record(inputs) | build_conversation_fields(judge_input, self._loaded)

    async def evaluate_run(self, judge_input: JudgeInput, inputs: dict[str, Json], budget: Budget | None) -> Reading:
        return await self.evaluate_record(judge_input.run_tree.run, self.build_record(judge_input, inputs))

    @abstractmethod
    async def evaluate_record(self, run: str, record: Json) -> Reading: ...


class PythonJudge(RecordJudge):
    def __init__(self, declared: spec.PythonJudge, loaded: LoadedProgram) -> None:
        self._reference, self._loaded = declared.python, loaded
        self._function = loaded.import_object(declared.python)
        if not is_judge(self._function):
            raise WhipError(f"`{declared.python}` is not decorated with @whip.judge")
        self.identity = identify_code_judge(declared, loaded)
        module_name, _, function_name = declared.python.partition(":")
        module = loaded.importer.finder.find_module(module_name) if declared.is_in_program else None
        self._required_paths = [(key,) for key in list_required_labels(module.tree, function_name)] if module else []

    def get_skip_reason(self, pin_name: str | None, expected: Json) -> str | None:
        return find_missing_label(self._required_paths, expected)

    async def evaluate_run(self, judge_input: JudgeInput, inputs: dict[str, Json], budget: Budget | None) -> Reading:
        load_conversation = partial(build_conversation_fields, judge_input, self._loaded)
        return await self._call_judge(judge_input.build_record(inputs), load_conversation, budget)

    async def evaluate_record(self, run: str, record: Json) -> Reading:
        fields = {name: value for name, value in record.items() if name not in CONVERSATION_FIELDS}
        return await self._call_judge(fields, lambda: record, None)

    async def _call_judge(
        self, fields: dict[str, Json], load_conversation: Callable[[], dict[str, Json]], budget: Budget | None
    ) -> Reading:
        from whip.effects.thread_pool import run_in_thread
        from whip.loader.tool_binding import describe_error

        modules = self._loaded.importer
        record = LazyRecord(_copy_record(fields), load_conversation)
        reads = CallReads(modules.read_tracker, self._reference)
        modules.activate()
        timeout = asyncio.timeout(JUDGE_TIMEOUT_SECONDS)
        models, executable_tools = self._loaded.model_resolver, self._loaded.settings.executable_tools
        scope = CapturingScope(models, budget, "the judge", True, executable_tools, may_swap=False)
        try:
            async with timeout:
                with scope, reads:
                    is_async = iscoroutinefunction(self._function)
                    answer = self._function(record) if is_async else await run_in_thread(self._call_function, record)
                    answer = await answer if isawaitable(answer) else answer
            reading = parse_answer(msgspec.to_builtins(answer, str_keys=True, enc_hook=_encode_value))
        except Paused:
            raise
        except (BlockedError, ProviderOutage) as error:
            reading = msgspec.structs.replace(build_error_reading(format_error(error)), outage=is_outage(error))
        except (Exception, SystemExit) as error:
            reading = (
                _TIMED_OUT
                if timeout.expired()
                else build_error_reading(f"the judge crashed: {describe_error(error, modules)}")
            )
            reading = msgspec.structs.replace(reading, outage=not timeout.expired() and is_outage(error))
        reason = redact_text(reading.reason, self._loaded.settings) if reading.reason else ""
        return msgspec.structs.replace(
            reading,
            reason=reason.encode(errors="replace").decode(),
            reads=reads.collect_hashes() | scope.collect_reads(),
        )

    def _call_function(self, record: Json) -> Any:
        try:
            return self._function(record)
        except SystemExit as stop:  # Raised through a future, it would stop the event loop.
            raise RuntimeError(f"it called exit({stop.code!r})") from None


def _encode_value(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "tolist"):  # NumPy's booleans and numbers.
        return value.tolist()
    raise TypeError(f"its answer holds a {type(value).__name__}, which is not plain data")


class ExecJudge(RecordJudge):
    def __init__(self, declared: spec.ExecJudge, loaded: LoadedProgram) -> None:
        if not loaded.allows_command(declared.command):
            hint = "add a glob for it to [exec] allow in whip.toml, or to WHIP_EXEC_ALLOW"
            raise WhipError(f"the judge `{declared.command}` is not allowed", hint)
        self._declared, self._loaded, self._settings = declared, loaded, loaded.settings
        self.identity = identify_code_judge(declared, loaded)

    async def evaluate_record(self, run: str, record: Json) -> Reading:
        from whip.effects.command import run_command

        args = {"argv": list(self._declared.argv), "stdin": record}
        call = Call(run, run, EffectRequest("exec.command", self._declared.command, args), ANY)
        try:
            async with asyncio.timeout(JUDGE_TIMEOUT_SECONDS):
                return convert_outcome(await run_command(call, self._settings.root, True, self._settings))
        except TimeoutError:
            return _TIMED_OUT


def _copy_record(fields: dict[str, Json]) -> dict[str, Json]:
    """Return a copy of `fields` that a judge may change. JSON is faster, but would expand what a long run shares."""
    if len(fields.get("effects") or ()) + len(fields.get("facts") or ()) > _MAX_JSON_COPIED_ENTRIES:
        return deepcopy(fields)
    return msgspec.json.decode(msgspec.json.encode(fields), type=dict[str, Json])
