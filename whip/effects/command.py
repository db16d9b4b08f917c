"""Executes `exec` effects."""

from pathlib import Path

import msgspec

from whip.config.redaction import redact_text
from whip.config.settings import Settings, read_settings
from whip.effects.call import Call
from whip.effects.subprocess_runner import arun_process
from whip.history.effects import Failure, Outcome
from whip.loader.dependencies.environment import is_dotenv_name
from whip.loader.dependencies.file_hashes import get_file_hashes
from whip.loader.dependencies.locations import is_system_path
from whip.schema.types import STRING, Choice, Json, ListType, Type

_MAX_TEXT_LENGTH = 4000


async def run_command(call: Call, root: Path, allowed: bool, settings: Settings | None = None) -> Outcome:
    """Run the command of `call` in `root`, and redact the API keys of `settings` (default: those read from `root`)."""
    command, args = call.request.target, call.request.args
    if not allowed:
        reason = f"`{command}` is not allowed: add a glob for it to [exec] allow in whip.toml, or to WHIP_EXEC_ALLOW"
        return Outcome(failure=Failure("not_allowed", reason))
    settings = settings or read_settings(root)
    stdin = msgspec.json.encode(args["stdin"]) + b"\n" if "stdin" in args else None
    file_hashes = _hash_argument_files(args["argv"], root)
    variables = {"WHIP_RUN_ID": call.run_id, "WHIP_IDEMPOTENCY_KEY": call.key}
    files = get_file_hashes(root)
    files.tree.begin_subprocess()
    try:
        result = await arun_process(args["argv"], stdin, root, env=variables)
    finally:
        reads = files.tree.end_subprocess()
    written = files.find_changed_paths(file_hashes)
    reads |= {path: digest for path, digest in file_hashes.items() if path not in written}
    stdout = redact_text(result.stdout.decode("utf-8-sig", errors="replace"), settings)
    if problem := result.error_message:
        reason = f"`{command}` {_truncate_middle(redact_text(problem, settings))}"
        kind, code = ("invalid_output", None) if result.stop_reason else ("nonzero_exit", result.exit_code)
        return Outcome(failure=Failure(kind, reason, exit_code=code, raw=_truncate_middle(stdout) or None), reads=reads)
    if call.returns is None:
        return Outcome({"exit_code": 0, "stdout": stdout}, reads=reads)
    try:
        return Outcome(_decode_stdout(stdout, call.returns, bool(args.get("each"))), reads=reads)
    except (msgspec.DecodeError, RecursionError) as error:
        reason = f"`{command}` did not write JSON: {error}"
        return Outcome(failure=Failure("invalid_output", reason, raw=_truncate_middle(stdout)), reads=reads)


def _hash_argument_files(argv: list[str], root: Path) -> dict[str, str]:
    """Return the hash, by path, of each file named in `argv`, since a subprocess's reads cannot be traced.

    Python scripts are omitted, because the version covers them, and so are `.env` files, which hold credentials.
    """
    files = get_file_hashes(root)
    arguments = (
        argument.rpartition("=")[2] for argument in argv[1:] if len(argument) < 1024 and not {"*", "\0"} & set(argument)
    )
    paths = (
        files.locator.get_dependency_path(str(root / argument))
        for argument in arguments
        if not argument.endswith(".py") and not is_dotenv_name(argument.rpartition("/")[2])
    )
    hashes = {path: files.hash_path(path) for path in paths if path and not is_system_path(path)}
    return {path: digest for path, digest in hashes.items() if digest}


def _decode_stdout(text: str, returns: Type, is_each: bool) -> Json:
    is_list = is_each or isinstance(returns, ListType)
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError:
        if is_list:
            return msgspec.json.Decoder().decode_lines(text)
        if returns == STRING or isinstance(returns, Choice):
            return text.removesuffix("\n").removesuffix("\r")
        raise
    if returns == STRING and not isinstance(value, str):
        return text.removesuffix("\n").removesuffix("\r")
    return [value] if is_list and not isinstance(value, list) else value


def _truncate_middle(text: str) -> str:
    half = _MAX_TEXT_LENGTH // 2
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:half]}…{text[-half:]}"
