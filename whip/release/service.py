"""Approves, releases and rolls back versions. Each step verifies the preceding one and is recorded in a file."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec import structs

from whip.config.redaction import redact_text
from whip.config.settings import Settings
from whip.effects.subprocess_runner import run_process
from whip.errors import Refused, WhipError
from whip.experiments.definitions import hash_judge_data_files, hash_outward_tools
from whip.gate.records import GateRecord, ReleaseHistory
from whip.gate.result import GateBasis, GateResult
from whip.loader.dependencies.file_hashes import get_file_hashes
from whip.loader.dependencies.keys import select_portable_reads
from whip.loader.program_loader import LoadedProgram
from whip.monitoring.claims_file import Claim
from whip.receipts import git, ssh_signing
from whip.receipts.judge_files import hash_judge_files
from whip.receipts.release_files import Release
from whip.receipts.repository import (
    FORMAT,
    NO_APPROVERS,
    VERSION_DIGITS,
    Receipt,
    ReceiptRepository,
    UntrustedError,
    get_code_hashes,
)
from whip.release.pending_claims import PendingClaims
from whip.runtime.clock import get_time_micros
from whip.runtime.executable_program import ExecutableProgram

NOT_RELEASED = "nothing was released"
_GATE_AGAIN = "run `whip gate` again"
_MIN_PREFIX_LENGTH = 4


class Approval(Receipt, frozen=True, kw_only=True):
    file: str
    notes: list[str]
    """Warnings and information for the approver."""


class Released(Release, frozen=True):
    claimed: tuple[Claim, ...] = ()
    """The claims that this release added to the claims file."""
    output: str = ""
    """The standard output of the `[release] publish` command."""
    problem: str | None = None
    """Why the publish command failed, or None. The version is current either way."""
    notes: tuple[str, ...] = ()


def read_gate(path: Path) -> GateResult:
    file = path / "gate.json" if path.is_dir() else path
    try:
        data = msgspec.json.decode(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise WhipError(f"cannot read {file}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise WhipError(f"{file} is not a gate's result: {error}") from None
    return GateResult.from_json(data, str(file))


class ReleaseService:
    def __init__(self, settings: Settings, history: ReleaseHistory, receipts: ReceiptRepository) -> None:
        self._settings = settings
        self._history = history
        self._receipts = receipts
        self._files = get_file_hashes(settings.root)

    def approve_version(
        self, loaded: LoadedProgram, get_current_basis: Callable[[], GateBasis], key: Path, gate_file: Path | None
    ) -> Approval:
        gate = self._get_latest_gate(loaded, gate_file)
        if gate.error_count:
            raise Refused(f"the latest gate of {_format_version(loaded)} did not pass (errors: {gate.error_count})")
        if gate.filters:
            raise Refused(
                f"the latest gate of {_format_version(loaded)} was filtered by {', '.join(gate.filters)}", _GATE_AGAIN
            )
        if changes := list(self._iter_basis_changes(gate.basis, get_current_basis())):
            more = f" and {len(changes) - 10} more" if changes[10:] else ""
            raise Refused(f"the gate is stale. Since it ran: {', '.join(changes[:10])}{more}", _GATE_AGAIN)
        # Include the files of this version's earlier receipts: a receipt that lists fewer files is not trusted.
        earlier = (
            previous
            for _, previous in self._receipts.iter_unverified(gate.workflow)
            if previous.version == gate.version
        )
        reads = {
            path: self._files.hash_path(path) or "" for previous in earlier for path in previous.reads
        } | gate.basis.reads
        named_paths = {path for hashes in hash_judge_data_files(loaded).values() for path in hashes}
        judge_data = {path: digest for path, digest in gate.basis.judge_reads.items() if path in named_paths}
        timestamp = get_time_micros()
        receipt = Receipt(
            kind="approval",
            workflow=gate.workflow,
            version=gate.version,
            revision=git.resolve_commit(self._settings.root),
            gate=gate.hash,
            approver=ssh_signing.get_signer_name(key, self._settings.release.approvers),
            time=_format_timestamp(timestamp),
            program=loaded.source.path,
            models=loaded.source.swaps,
            code=get_code_hashes(loaded) | _get_external_code_hashes(loaded),
            reads=reads,
            gauges=gate.basis.gauges,
            baseline=gate.baseline.version or gate.baseline.label,
            accepted_gauge_changes=gate.accepted_gauge_changes,
            accepted_pin_changes=gate.accepted_pin_changes,
            accepted_tool_changes=gate.accepted_tool_changes,
            outward=hash_outward_tools(ExecutableProgram(loaded).manifest, loaded),
            accepted_regressions=gate.accepted_regressions,
            sequence=self._receipts.get_next_sequence(gate.workflow),
            certificates=gate.certificates,
            judge_code=hash_judge_files(loaded) | judge_data,
        )
        notes = list(self._iter_approval_notes(gate, receipt))
        signed = self._receipts.write_receipt(receipt, key)
        self._history.add_receipt(receipt, timestamp)
        return Approval(**structs.asdict(receipt), file=signed.file, notes=notes)

    def _get_latest_gate(self, loaded: LoadedProgram, file: Path | None) -> GateRecord:
        """Return the newest gate result for `loaded` from the store or `file`. Raise `Refused` if there is none.

        If the gate in `file` has errors or filters, it is returned even if it is older.
        """
        gates = [self._history.get_latest_gate(loaded.workflow.name, loaded.version)]
        if file is not None:
            file_gate = GateRecord.from_result(read_gate(file))
            if (file_gate.workflow, file_gate.version) != (loaded.workflow.name, loaded.version):
                subject = (
                    f"{file_gate.workflow} {file_gate.version[:VERSION_DIGITS]}"
                    if file_gate.version
                    else "saved outputs"
                )
                raise Refused(f"{file} is a gate of {subject}, not of {_format_version(loaded)}", _GATE_AGAIN)
            if file_gate.error_count or file_gate.filters:
                return file_gate
            gates.append(file_gate)
        latest = max(filter(None, gates), key=lambda gate: gate.made_at, default=None)
        if latest is None:
            raise Refused(
                f"{_format_version(loaded)} has no gate", "run `whip gate`, or give the one that CI made with --gate"
            )
        return latest

    def _iter_basis_changes(self, old: GateBasis, new: GateBasis) -> Iterator[str]:
        yield from _iter_differences("pin", old.pins, new.pins)
        yield from _iter_differences("gauge", old.gauges, new.gauges)
        yield from (f"{path} changed" for path in self._files.find_changed_paths(old.reads | old.judge_reads))

    def _iter_approval_notes(self, gate: GateRecord, receipt: Receipt) -> Iterator[str]:
        baseline = "the release that was current" if gate.baseline.kind == "release" else gate.baseline.label
        same = ", which is this same version" * (gate.baseline.version == gate.version)
        yield f"the gate compared it with {baseline}{same} (warnings: {gate.warning_count})"
        if unread := [path for path in receipt.reads if path not in gate.basis.reads]:
            yield f"it also covers files that only an earlier gate read, as they are now: {', '.join(unread[:10])}"
        if gate.needs_review:
            yield "the gate asked for a review"
        if accepted := (*gate.accepted_gauge_changes, *gate.accepted_pin_changes, *gate.accepted_tool_changes):
            yield f"the gate accepted changes to {', '.join(accepted)}"
        earlier = self._receipts.iter_unverified(gate.workflow, gate.version)
        if revocation := next(filter(None, (self._receipts.find_revocation(other) for _, other in earlier)), None):
            yield f"this version was rolled back by {revocation}, and this approval makes it trusted again"
        if gate.accepted_regressions:
            yield "the gate ran with --accept-regressions"
        current = self._history.get_current_release(gate.workflow)
        if current and current.version not in (gate.version, gate.baseline.version):
            yield f"that is not the current release, {current.version[:VERSION_DIGITS]}"
        if self._settings.release.approvers is None:
            yield NO_APPROVERS
        if receipt.revision and git.has_uncommitted_changes(self._settings.root):
            yield "commit the receipt together with your changes, so that later gates can load this version"

    def release_version(
        self, loaded: LoadedProgram, edition: str, claims: PendingClaims, *, republish: bool
    ) -> Released:
        """Make `loaded` current and publish it. If it is current, publish again after a failure or on `republish`."""
        trust = self._receipts.check_trust(loaded.workflow.name, loaded.version)
        if (signed := trust.signed) is None:
            raise UntrustedError(trust, NOT_RELEASED)
        claims.prepare_claims()
        with self._history.db.transaction(exclusive=True):
            past = self._history.list_releases(trust.workflow)
            if past and self._is_on_disk(past[-1], loaded):
                release = past[-1]
                if not republish and release.published is not False:
                    hint = "--republish runs the publish command again" if self._settings.release.publish else None
                    raise Refused(f"{_format_version(loaded)} is already the current release", hint)
            elif signed.receipt.kind == "rollback" or any(self._is_on_disk(earlier, loaded) for earlier in past):
                hint = f"whip rollback {loaded.version[:VERSION_DIGITS]} --key SSH_KEY"
                raise Refused(
                    f"{_format_version(loaded)} was current before, so releasing it again is a rollback", hint
                )
            else:
                previous = past[-1].version if past else None
                fields = (
                    trust.workflow,
                    trust.version,
                    _get_time_after(past[-1] if past else None),
                    signed.approver,
                    signed.file,
                    signed.receipt,
                )
                release = Release("release", *fields, edition, previous, claims.pending)
                self._history.add_release(release)
            claims.save_claims()
        return structs.replace(self._publish_release(release), claimed=tuple(claims.added), notes=tuple(claims.notes))

    def roll_back(self, version: str, key: Path, load_from_disk: Callable[[Receipt], LoadedProgram | None]) -> Released:
        approvers = self._settings.release.approvers
        if approvers is None:
            raise Refused(NO_APPROVERS)
        target, current = self._find_rollback_target(version)
        if not self._history.is_stored(target):  # The new receipt copies the content of the target's receipt.
            self._receipts.require_signature(target.file)
        timestamp, approver = get_time_micros(), ssh_signing.get_signer_name(key, approvers)
        receipt = structs.replace(
            target.receipt,
            format=FORMAT,
            kind="rollback",
            approver=approver,
            time=_format_timestamp(timestamp),
            replaces=current.version,
            # The checkout may be older than the current release, and lack its receipt.
            sequence=max(self._receipts.get_next_sequence(target.workflow), current.receipt.sequence + 1),
        )
        signed = self._receipts.write_receipt(receipt, key)
        fields = (target.workflow, target.version, _get_time_after(current), signed.approver, signed.file, receipt)
        release = Release("rollback", *fields, target.edition, current.version)
        with self._history.db.transaction(exclusive=True):
            if self._history.list_releases(target.workflow)[-1].made_at != current.made_at:
                self._receipts.remove_receipt(signed.file)  # It would revoke a version without rolling it back.
                raise Refused("another release was made meanwhile", "see `whip releases`, and decide again")
            self._history.add_receipt(receipt, timestamp)
            self._history.add_release(release)
        if (loaded := load_from_disk(receipt)) and self._is_on_disk(release, loaded):
            return self._publish_release(release)
        # Do not publish: the command would ship the files of the version that is being rolled back.
        restore = f"check out {receipt.revision[:VERSION_DIGITS]}" if receipt.revision else "restore its files"
        next_step = ", then run `whip release --republish`" if self._settings.release.publish else ""
        return Released(
            **structs.asdict(release), notes=(f"the files on disk are not that version: {restore}{next_step}",)
        )

    def _find_rollback_target(self, prefix: str) -> tuple[Release, Release]:
        """Return the earlier release whose version starts with `prefix`, and the current release of its workflow."""
        releases = self._history.list_releases()
        digits = prefix.strip().lower().rstrip("….")
        matches = [past for past in releases if len(digits) >= _MIN_PREFIX_LENGTH and past.version.startswith(digits)]
        if not matches:
            raise Refused(f"no version `{prefix}` has been released, so it cannot be rolled back to", "`whip releases`")
        if len({past.version for past in matches}) > 1:
            raise WhipError(f"more than one version starts with `{prefix}`", "give more of its digits")
        current = [past for past in releases if past.workflow == matches[0].workflow][-1]
        # Releases that differ only in a file that a tool reads have the same version.
        identity = current.version, current.receipt.reads
        others = [past for past in matches if (past.version, past.receipt.reads) != identity]
        if not others:
            raise Refused(f"{current.workflow} {current.version[:VERSION_DIGITS]} is already the current release")
        return next(
            (past for past in others if not self._files.find_changed_paths(past.receipt.reads)), others[-1]
        ), current

    def _is_on_disk(self, release: Release, loaded: LoadedProgram) -> bool:
        return release.version == loaded.version and not self._files.find_changed_paths(release.receipt.reads)

    def _publish_release(self, release: Release) -> Released:
        command = self._settings.release.publish
        if command is None:
            return Released(*structs.astuple(release))
        variables = {
            "WHIP_ACTION": release.kind,
            "WHIP_WORKFLOW": release.workflow,
            "WHIP_VERSION": release.version,
            "WHIP_REVISION": release.receipt.revision or "",
            "WHIP_RECEIPT": release.file,
        }
        finished = run_process(shlex.split(command), None, self._settings.root, env=variables)
        self._history.add_publication(release, not finished.error_message, get_time_micros())
        return Released(
            **structs.asdict(structs.replace(release, published=not finished.error_message)),
            output=redact_text(finished.stdout.decode(errors="replace"), self._settings),
            problem=finished.error_message and redact_text(f"`{command}` {finished.error_message}", self._settings),
        )


def _get_time_after(release: Release | None) -> int:
    """Return the current time in microseconds, but later than `release`, which another machine may have made."""
    return max(get_time_micros(), release.made_at + 1 if release else 0)


def _iter_differences(noun: str, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name):
            change = "was added" if name not in old else "changed" if name in new else "was removed"
            yield f"{noun} `{name}` {change}"


def _get_external_code_hashes(loaded: LoadedProgram) -> dict[str, str]:
    """Return the hashes of the modules outside the project that the tools of `loaded` import."""
    imports = (tool.importer.read_tracker.get_import_hashes(tool.reference) for tool in loaded.tools.values())
    return select_portable_reads({key: digest for hashes in imports for key, digest in hashes.items()})


def _format_version(loaded: LoadedProgram) -> str:
    return f"{loaded.workflow.name} {loaded.version[:VERSION_DIGITS]}"


def _format_timestamp(micros: int) -> str:
    return datetime.fromtimestamp(micros // 10**6, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
