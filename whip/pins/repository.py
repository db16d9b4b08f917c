"""Stores pins as `pins/NAME.json` files: the labels first, then one event per line."""

import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from whip.errors import WhipError, suggest_name
from whip.files import lock_directory, sync_directory, write_files
from whip.history.copies import InvalidCopyError
from whip.pins.input_keys import InputKeys, compute_input_keys, merge_input_keys
from whip.pins.log_format import expand_log, format_log
from whip.pins.model import (
    FORMAT,
    Definitions,
    Pin,
    PinHeader,
    RecordedLog,
    Recording,
    RecordingSummary,
    compute_checksum,
)
from whip.schema.types import Json

MAX_PIN_BYTES = 1 << 30
_NAME = re.compile(r"\w[\w.+=@-]{0,149}")
_MAX_ERRORS_SHOWN = 50


class _PinFile[R: RecordingSummary](Struct, forbid_unknown_fields=True):
    format: int
    scenario: str
    checksum: str
    recorded: R
    expected: Json = None
    critical: bool = False
    sealed: bool = False
    tags: tuple[str, ...] = ()
    input_keys: InputKeys | None = None
    """Stored so that a header needs no events. None in format 1."""
    definitions: Definitions | None = None


class _FormatHeader(Struct):
    format: int


_encode = msgspec.json.Encoder().encode
_SUMMARY_DECODER = msgspec.json.Decoder(_PinFile[RecordingSummary])
_RECORDING_DECODER = msgspec.json.Decoder(_PinFile[Recording])


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        hint = "use at most 150 letters, digits, `-`, `_` and `.`"
        raise WhipError(f"{name!r} cannot name a pin", hint)
    return name


class PinRepository:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_path(self, name: str) -> Path:
        return self.directory / f"{check_name(name)}.json"

    def list_names(self) -> list[str]:
        try:
            files = os.listdir(self.directory)  # noqa: PTH208 - no Path for each of 100,000 pins
        except FileNotFoundError:
            return []
        except OSError as error:
            raise WhipError(f"cannot read the pins in {self.directory}: {error.strerror}") from None
        return sorted(file[:-5] for file in files if file.endswith(".json") and not file.startswith("."))

    def has_pin(self, name: str) -> bool:
        return self.get_path(name).exists()

    def load_headers(self, names: Iterable[str] | None = None, *, verify: bool = False) -> list[PinHeader]:
        """Load the headers of the pins in `names`, or of all pins. One error lists every damaged or duplicate pin.

        Checksums are checked only with `verify`, because that requires decoding the events.
        """
        headers, keys, errors, files = [], [], [], dict[str, str]()
        definitions: dict[bytes, Definitions | None] = {}  # Most pins have equal ones, and so share one object.
        for name in self.list_names() if names is None else dict.fromkeys(map(self._require_pin, names)):
            try:
                file: _PinFile[Any] = self._read_verified(name) if verify else self._read_file(name, _SUMMARY_DECODER)
                keys.append(file.input_keys or compute_input_keys(self._read_file(name, _RECORDING_DECODER).recorded))
            except WhipError as error:
                errors.append(error.message)
                continue
            if (first := files.setdefault(file.scenario, name)) != name:
                paths = f"{self._format_path(first)} and {self._format_path(name)}"
                errors.append(f"{paths} are duplicates: both hold `{file.scenario}`")
            file.definitions = definitions.setdefault(msgspec.json.encode(file.definitions), file.definitions)
            headers.append(_build_header(name, file, keys[-1].content))
        if errors:
            more = [f"… and {len(errors) - _MAX_ERRORS_SHOWN} more"] * (len(errors) > _MAX_ERRORS_SHOWN)
            raise WhipError("\n".join(errors[:_MAX_ERRORS_SHOWN] + more), "restore them from git, or `whip unpin` them")
        return [
            header if header.input_key == key else msgspec.structs.replace(header, input_key=key)
            for header, key in zip(headers, merge_input_keys(keys), strict=True)
        ]

    def load_pin(self, name: str) -> Pin:
        file = self._read_verified(name)
        keys = file.input_keys or compute_input_keys(file.recorded)
        return Pin(_build_header(name, file, keys.content), file.recorded)

    @contextmanager
    def lock_pins(self) -> Iterator[None]:
        """Exclude other writers of pins, so that a pin read in the block is still current when it is saved."""
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_directory(self.directory))
            except OSError as error:
                raise WhipError(f"cannot write to {self.directory}: {error.strerror}") from None
            yield

    def save_pin(self, header: PinHeader, recording: Recording) -> None:
        contents = {self.get_path(header.name): _format_pin_file(header, recording)}
        try:
            with self.lock_pins():
                write_files(contents)
        except OSError as error:
            raise WhipError(f"cannot write {self._format_path(header.name)}: {error.strerror}") from None

    def remove_pins(self, names: Iterable[str]) -> list[str]:
        """Delete the pins in `names` and return their names. If any name is unknown, delete none."""
        known = list(dict.fromkeys(map(self._require_pin, names)))
        if not known:
            return []
        with self.lock_pins():
            for name in known:
                try:
                    (self.directory / f"{name}.json").unlink(missing_ok=True)
                except OSError as error:
                    raise WhipError(f"cannot remove {self._format_path(name)}: {error.strerror}") from None
            sync_directory(self.directory)
        return known

    def _require_pin(self, name: str) -> str:
        if "/" in name or "\0" in name or not os.path.exists(f"{self.directory}/{name}.json"):  # noqa: PTH110
            raise self._build_not_found_error(name)
        return name

    def _build_not_found_error(self, name: str) -> WhipError:
        return WhipError(
            f"there is no pin `{name}`", suggest_name(name, self.list_names()[:5000]) or "`whip pins` lists them"
        )

    def _read_verified(self, name: str) -> _PinFile[Recording]:
        file = self._read_file(name, _RECORDING_DECODER)
        if compute_checksum(file.recorded) != file.checksum:
            hint = "only `expected`, `critical`, `sealed` and `tags` may be edited: restore the file, or pin again"
            raise WhipError(f"{self._format_path(name)} is damaged: its recording does not match its checksum", hint)
        return file

    def _read_file[R: RecordingSummary](self, name: str, decoder: msgspec.json.Decoder[_PinFile[R]]) -> _PinFile[R]:
        try:
            with open(f"{self.directory}/{name}.json", "rb", buffering=0) as stream:  # noqa: PTH123 - twice as fast
                if os.fstat(stream.fileno()).st_size > MAX_PIN_BYTES:
                    raise WhipError(f"{self._format_path(name)} is over the limit of {MAX_PIN_BYTES:,} bytes")
                text = stream.read().removeprefix(BOM_UTF8)
        except FileNotFoundError:
            raise self._build_not_found_error(name) from None
        except OSError as error:
            raise WhipError(f"cannot read {self._format_path(name)}: {error.strerror}") from None
        try:
            try:
                file = decoder.decode(text)
            except msgspec.ValidationError:
                self._check_format(name, msgspec.json.decode(text, type=_FormatHeader).format)
                raise
            self._check_format(name, file.format)
            if isinstance(file.recorded, Recording) and (log := expand_log(file.recorded.log, text)):
                file.recorded = msgspec.structs.replace(file.recorded, log=log)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, InvalidCopyError) as error:
            raise WhipError(
                f"{self._format_path(name)} is damaged: {_replace_offset_with_line(str(error), text)}"
            ) from None
        return file

    def _check_format(self, name: str, file_format: int) -> None:
        if file_format > FORMAT:
            raise WhipError(
                f"{self._format_path(name)} has format {file_format}, and this whip reads up to {FORMAT}: upgrade whip"
            )

    def _format_path(self, name: str) -> str:
        return f"{self.directory.name}/{name}.json"


def _replace_offset_with_line(message: str, text: bytes) -> str:
    return re.sub(r"\(byte (\d+)\)", lambda match: f"(line {text.count(10, 0, int(match[1])) + 1})", message)


def _build_header[R: RecordingSummary](name: str, file: _PinFile[R], input_key: str) -> PinHeader:
    summary: RecordingSummary = file.recorded
    if isinstance(summary, Recording):  # Drop the events, so that a header does not keep them in memory.
        summary = RecordingSummary(*msgspec.structs.astuple(summary)[: len(RecordingSummary.__struct_fields__)])
    labels = file.expected, file.critical, file.sealed, file.tags
    return PinHeader(name, file.checksum, summary, *labels, input_key, file.definitions)


def _format_pin_file(header: PinHeader, recording: Recording) -> bytes:
    labels = {"expected": header.expected, "critical": header.critical, "sealed": header.sealed, "tags": header.tags}
    top = {"format": FORMAT, "scenario": header.name, **labels, "checksum": header.checksum}
    top["input_keys"] = compute_input_keys(recording)
    top["definitions"] = header.definitions
    recorded = msgspec.to_builtins(msgspec.structs.replace(recording, log=RecordedLog([])))
    del recorded["log"]
    recorded["log"] = None  # The last key.
    head = msgspec.json.format(_encode(top | {"recorded": recorded}), indent=2)
    return head[: head.rindex(b"null")] + format_log(recording) + b"\n  }\n}\n"
