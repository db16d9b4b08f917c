"""Redacts existing pins."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

from whip.api.arguments import Progress
from whip.api.resources import LazyStore, Runtime
from whip.api.workspace import Workspace

if TYPE_CHECKING:
    from whip.config.file_schema import RedactionMode
    from whip.privacy.screening import PinScreen


class Redacted(Struct):
    pins: list[str] = []
    """The names of the pins that were rewritten."""
    unchanged: int = 0
    failed: dict[str, str] = {}
    """Why each pin that still has personal data could not be redacted, by name."""
    warnings: list[str] = []


def create_pin_screen(workspace: Workspace, runtime: Runtime, mode: RedactionMode | None = None) -> PinScreen:
    from whip.privacy.screening import PinScreen

    return PinScreen(workspace.settings, lambda: runtime.context, mode)


class RedactionService(Struct, frozen=True):
    workspace: Workspace
    store: LazyStore
    runtime: Runtime

    def redact_pins(self, names: str | Iterable[str] = (), *, progress: Progress | None = None) -> Redacted:
        """Replace the personal data and keys in the pins `names`, or in all pins, with surrogates."""
        from msgspec.structs import replace

        from whip.pins.capture import CapturedRun
        from whip.pins.model import compute_checksum
        from whip.privacy.screening import PrivacyError
        from whip.store.tables.evidence import update_pin_input

        repository, screen = self.workspace.pins, create_pin_screen(self.workspace, self.runtime, "redact")
        headers = repository.load_headers(([names] if isinstance(names, str) else list(names)) or None, verify=True)
        result, old_checksums = Redacted(), {}
        for count, header in enumerate(headers, 1):
            with repository.lock_pins():
                pin = repository.load_pin(header.name)
                try:
                    captured, expected = screen.screen_pin(
                        pin.name, CapturedRun(pin.recording, []), pin.header.expected
                    )
                except PrivacyError as error:
                    result.failed[pin.name] = error.message
                    continue
                recording = captured.recording
                if (recording, expected) == (pin.recording, pin.header.expected):
                    result.unchanged += 1
                    continue
                name = (captured.new_name or pin.name).replace(pin.recording.run[4:16], recording.run[4:16])
                checksum = compute_checksum(recording)
                repository.save_pin(replace(pin.header, name=name, checksum=checksum, expected=expected), recording)
                repository.remove_pins([pin.name] * (name != pin.name))
            old_checksums[name] = pin.header.checksum
            result.warnings += [f"`{name}`: {warning}" for warning in captured.warnings]
            if progress:
                progress(count, len(headers))
        for header in repository.load_headers() if old_checksums else ():
            if header.name in old_checksums:  # Otherwise a failure of the original would count as a removed input.
                update_pin_input(
                    self.store.db, old_checksums[header.name], header.recorded.input_hash, header.input_key
                )
        result.pins = list(old_checksums)
        return result
