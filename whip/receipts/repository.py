"""Reads, writes and verifies receipts: signed files that record who approved which version."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Struct

from whip.config.settings import Settings
from whip.errors import Refused, WhipError
from whip.files import write_files
from whip.loader.dependencies.file_hashes import compute_hash, get_file_hashes
from whip.loader.program_loader import LoadedProgram
from whip.receipts import ssh_signing
from whip.receipts.judge_files import hash_judge_files

FORMAT = 2
RECEIPT_DIRECTORY = "releases"
VERSION_DIGITS = 12
"""The number of hex digits shown of a version hash."""
_MAX_BYTES = 16 * 1024 * 1024
_FAILURE_CACHE_SECONDS = 10
NO_APPROVERS = "no approvers are set: name an allowed-signers file in [release] approvers, or in WHIP_APPROVERS"


class Certificate(Struct, frozen=True):
    """A bar that a gate certified."""

    bar: str
    threshold: float | None
    """The bar's threshold, normalized to [0, 1]."""
    n: int
    audited: bool = False


class Receipt(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Literal["approval", "rollback"]
    workflow: str
    version: str
    revision: str | None
    gate: str
    """The `hash` in the passing gate's `gate.json`."""
    approver: str
    time: str
    program: str
    models: tuple[str, ...] = ()
    code: dict[str, str] = {}
    """The hash of each Python file of the version's tools, by path."""
    reads: dict[str, str] = {}
    """The hash of each file that those tools read, by path."""
    gauges: dict[str, str] = {}
    """A hash of each gauge's judge and bar, by gauge name."""
    baseline: str = ""
    accepted_gauge_changes: tuple[str, ...] = ()
    accepted_pin_changes: tuple[str, ...] = ()
    accepted_tool_changes: tuple[str, ...] = ()
    outward: dict[str, str] = {}
    """A hash of each outward tool and command, by name."""
    accepted_regressions: bool = False
    replaces: str | None = None
    """For a rollback, the version that was current before it. Its earlier receipts are revoked."""
    sequence: int = 0
    """One more than that of the workflow's latest receipt at signing, so that the order depends on no clock."""
    certificates: dict[str, Certificate] = {}
    """The bars that the gate certified, by gauge name."""
    judge_code: dict[str, str] | None = None
    """The hash of each Python file and script of the judges, by path. None in format 1."""

    @property
    def order(self) -> tuple[int, str]:
        """The sort key of signing order. Format 1 receipts have only a time."""
        return self.sequence, self.time


class SignedReceipt(Struct, frozen=True):
    file: str
    receipt: Receipt
    approver: str
    """The signer's name in the approvers file, which may differ from `receipt.approver`."""


class Trust(Struct, frozen=True):
    trusted: bool
    workflow: str
    version: str
    reason: str
    signed: SignedReceipt | None = None

    def __bool__(self) -> bool:
        return self.trusted

    @property
    def status(self) -> str:
        return "TRUSTED" if self.trusted else "UNTRUSTED"

    @property
    def summary(self) -> str:
        return f"{self.workflow} {self.version[:VERSION_DIGITS]} is {self.status}: {self.reason}"


class UntrustedError(Refused):
    def __init__(self, trust: Trust, consequence: str) -> None:
        hint = "`whip gate`, then `whip approve`; `whip run --rehearse` needs no approval"
        super().__init__(f"{consequence}: {trust.summary}", hint)
        self.trust = trust


def get_code_hashes(loaded: LoadedProgram) -> dict[str, str]:
    return {os.path.relpath(file.path, loaded.settings.root): file.digest for file in loaded.source_files if file.path}


class ReceiptRepository:
    """The project's `releases` directory. Verification results are cached, so a repeated check costs a few stats."""

    def __init__(self, settings: Settings) -> None:
        self._root = settings.root
        self._directory = str(settings.root / RECEIPT_DIRECTORY)
        self._approvers = settings.release.approvers
        self._files = get_file_hashes(settings.root)
        self._cache: dict[str, tuple[tuple[str | None, ...], float, SignedReceipt | str]] = {}
        self._judge_coverage: WeakKeyDictionary[LoadedProgram, object] = WeakKeyDictionary()
        self._rollbacks: tuple[object, list[tuple[str, Receipt]]] = (None, [])

    def write_receipt(self, receipt: Receipt, key: Path) -> SignedReceipt:
        """Sign `receipt` with `key` and save it. Raise `Refused` if approvers are set and do not include `key`."""
        body = msgspec.json.format(msgspec.json.encode(receipt), indent=2) + b"\n"
        signature = ssh_signing.sign_message(body, key)
        try:
            approver = (
                ssh_signing.verify_signature(body, signature, self._approvers) if self._approvers else receipt.approver
            )
        except Refused as refusal:
            raise Refused(f"a receipt signed with {key} would be untrusted: {refusal.message}") from None
        file = (
            f"{RECEIPT_DIRECTORY}/{_format_file_prefix(receipt.workflow, receipt.version)}{compute_hash(body)[:8]}.json"
        )
        try:
            write_files({self._root / f"{file}.sig": signature, self._root / file: body})
        except OSError as error:
            raise WhipError(f"cannot write {file}: {error.strerror}") from None
        return SignedReceipt(file, receipt, approver)

    def remove_receipt(self, file: str) -> None:
        for name in (file, f"{file}.sig"):
            (self._root / name).unlink(missing_ok=True)

    def require_trust(self, loaded: LoadedProgram, refused: str = "no live run may start") -> None:
        """Raise `UntrustedError` unless a valid receipt approves the version of `loaded`.

        Before its tools are imported, a receipt that covers their files suffices. `refused` names the blocked action.
        """
        trust = self.check_trust(loaded.workflow.name, loaded.version)
        if not trust and (loaded.imports or not self._covers_code(loaded)):
            raise UntrustedError(trust, refused)

    def _covers_code(self, loaded: LoadedProgram) -> bool:
        """Return whether a valid receipt lists every tool file of `loaded`, and none of its files has changed.

        The receipt may list more files: those that are found only after a tool extends `sys.path`.
        """
        code = get_code_hashes(loaded).items()
        return not code or any(
            code <= receipt.code.items()
            and not self._files.find_changed_paths(receipt.code)
            and not self.find_revocation(receipt)
            and self._approvers
            and isinstance(self._verify_cached(file, self._approvers), SignedReceipt)
            for file, receipt in self.iter_unverified(loaded.workflow.name)
        )

    def covers_judges(self, loaded: LoadedProgram) -> bool:
        """Return whether a valid receipt lists every file of the judges of `loaded`, and none of its files changed."""
        listing = self._files.list_directory(self._directory)
        if loaded in self._judge_coverage and self._judge_coverage[loaded] is listing:
            return True
        files = hash_judge_files(loaded).items()
        receipts = list(self.iter_unverified(loaded.workflow.name)) if files else []
        # A format 1 receipt lists no judges. It covers those of its version until that version is approved again.
        is_listed = any(other.version == loaded.version and other.judge_code is not None for _, other in receipts)

        def lists_files(receipt: Receipt) -> bool:
            if receipt.judge_code is None:
                return receipt.version == loaded.version and not is_listed
            return files <= receipt.judge_code.items() and not self._files.find_changed_paths(receipt.judge_code)

        is_covered = not files or any(
            lists_files(receipt)
            and not self.find_revocation(receipt)
            and self._approvers
            and isinstance(self._verify_cached(file, self._approvers), SignedReceipt)
            for file, receipt in receipts
        )
        if is_covered:
            self._judge_coverage[loaded] = listing
        return is_covered

    def get_next_sequence(self, workflow: str) -> int:
        return 1 + max((receipt.sequence for _, receipt in self.iter_unverified(workflow)), default=0)

    def find_revocation(self, receipt: Receipt) -> str | None:
        """Return the path of a later rollback that replaces the version of `receipt`, or None.

        The rollback's signature is not verified: removing its signer from the approvers must not restore trust.
        """
        listing = self._files.list_directory(self._directory)
        if self._rollbacks[0] is not listing:  # The listing is the same object while the directory is unchanged.
            self._rollbacks = (listing, [entry for entry in self.iter_unverified() if entry[1].kind == "rollback"])
        for file, rollback in self._rollbacks[1]:
            is_replaced = (rollback.workflow, rollback.replaces) == (receipt.workflow, receipt.version)
            if is_replaced and rollback != receipt and rollback.order >= receipt.order:
                return file
        return None

    def require_signature(self, file: str) -> None:
        """Raise `Refused` unless a listed approver signed the receipt in `file`."""
        result = self._verify_cached(file, self._approvers) if self._approvers else NO_APPROVERS
        if isinstance(result, str):
            raise Refused(f"{file} is not a valid receipt: {result}")

    def iter_unverified(self, workflow: str = "", version: str = "") -> Iterator[tuple[str, Receipt]]:
        """Yield the path and content of each receipt named for `workflow` and `version`, with no signature check."""
        prefix = _format_file_prefix(workflow, version) if version else workflow and f"{workflow}-"
        for name in self._files.list_directory(self._directory):
            if name.startswith(prefix) and name.endswith(".json"):
                with suppress(Refused, msgspec.DecodeError, RecursionError):
                    yield (
                        f"{RECEIPT_DIRECTORY}/{name}",
                        msgspec.json.decode(self._read_file(f"{RECEIPT_DIRECTORY}/{name}"), type=Receipt),
                    )

    def check_trust(self, workflow: str, version: str) -> Trust:
        if self._approvers is None:
            return Trust(False, workflow, version, NO_APPROVERS)
        prefix, errors, valid = _format_file_prefix(workflow, version), [], []
        for name in sorted(
            n for n in self._files.list_directory(self._directory) if n.startswith(prefix) and n.endswith(".json")
        ):
            signed = self._verify_cached(f"{RECEIPT_DIRECTORY}/{name}", self._approvers)
            if isinstance(signed, str):
                errors.append(f"{RECEIPT_DIRECTORY}/{name}: {signed}")
            elif (signed.receipt.workflow, signed.receipt.version) != (workflow, version):
                errors.append(f"{RECEIPT_DIRECTORY}/{name} approves another version, {signed.receipt.version}")
            elif revocation := self.find_revocation(signed.receipt):
                errors.append(f"it was rolled back by {revocation}")
            else:
                valid.append(signed)
        for signed in sorted(valid, key=lambda entry: entry.receipt.order, reverse=True):
            # Skip a receipt that lists fewer files than another: it would approve any edit of the other files.
            if any(signed.receipt.reads.items() < other.receipt.reads.items() for other in valid):
                continue
            if changed := self._files.find_changed_paths(signed.receipt.reads):
                errors.insert(0, f"{', '.join(changed)} changed after {signed.file} approved it")
                continue
            return Trust(True, workflow, version, f"approved by {signed.approver} at {signed.receipt.time}", signed)
        return Trust(False, workflow, version, "; ".join(dict.fromkeys(errors)) or self._explain_unapproved(workflow))

    def _explain_unapproved(self, workflow: str) -> str:
        others = any(name.startswith(f"{workflow}-") for name in self._files.list_directory(self._directory))
        detail = ": the program, a tool or a model's settings differ from every approved one" if others else ""
        return f"there is no receipt for this version in {RECEIPT_DIRECTORY}/{detail}"

    def _verify_cached(self, file: str, approvers: Path) -> SignedReceipt | str:
        """Return the verified receipt in `file`, or the reason that it is invalid.

        The result is cached until the receipt, its signature or `approvers` changes.
        """
        paths = (file, f"{file}.sig", str(approvers))
        digests = tuple(map(self._files.hash_path, paths))
        cached_digests, expires_at, result = self._cache.get(file, ((), 0.0, ""))
        if cached_digests == digests and time.time() < expires_at:
            return result
        try:
            expires_at = int(time.time()) + 1 if ssh_signing.may_expire(approvers) else float("inf")
            result = self._verify_file(file, approvers)
        except Refused as refusal:
            # Cache failures too, or one invalid receipt would cost every run three ssh-keygen processes.
            result, expires_at = refusal.message, time.time() + _FAILURE_CACHE_SECONDS
        if digests == tuple(map(self._files.hash_path, paths)):
            self._cache[file] = (digests, expires_at, result)
        return result

    def _verify_file(self, file: str, approvers: Path) -> SignedReceipt:
        body = self._read_file(file)
        approver = ssh_signing.verify_signature(body, self._read_file(f"{file}.sig"), approvers)
        try:
            data = msgspec.json.decode(body, type=dict)
            if data.get("format") not in range(1, FORMAT + 1):
                raise Refused(f"it has format {data.get('format')}, and this whip reads up to {FORMAT}; upgrade whip")
            return SignedReceipt(file, msgspec.convert(data, Receipt), approver)
        except msgspec.DecodeError as error:
            raise Refused(f"it is not a receipt: {error}") from None

    def _read_file(self, file: str) -> bytes:
        path = self._root / file
        try:
            if not path.is_file() or path.stat().st_size > _MAX_BYTES:
                raise Refused(f"{file} is missing, or is not what `whip approve` writes")
            return path.read_bytes().replace(b"\r\n", b"\n")  # git may convert line ends on checkout.
        except OSError as error:
            raise Refused(f"cannot read {file}: {error.strerror}") from None


def _format_file_prefix(workflow: str, version: str) -> str:
    return f"{workflow}-{version[:VERSION_DIGITS]}-"
