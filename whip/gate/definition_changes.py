"""Finds the changes that running the cases cannot test: edits of outward tools, and of the gauges that pins record."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from shlex import quote

from whip.errors import WhipError, suggest_name
from whip.experiments.definitions import FileHashesByName, find_tool_changes, hash_data_file, hash_judges
from whip.gate.baseline import Baseline
from whip.gate.findings import Finding, Severity
from whip.gate.records import TOOL_CHANGED, ReleaseHistory
from whip.gate.result import GateResult
from whip.gate.suite_changes import GaugeInfo, build_change_finding, implies_bar
from whip.gate.variant import VariantProfile
from whip.loader.dependencies.file_hashes import compute_hash
from whip.pins.model import PinHeader
from whip.receipts.repository import Receipt, ReceiptRepository
from whip.scoring.gauge_set import GaugeSet
from whip.scoring.readings import Scale
from whip.stats.bars import format_bar
from whip.store.store import Store

_JUDGE_CHANGED = "its judge differs from the one that the pins were made with"


class DefinitionCheck:
    """Adds findings to `result` for the judges, bars and outward tools that the candidate has changed.

    A baseline that is a revision or a release has its own tools and judges to compare with. The recordings have none,
    and another file may share the candidate's, so with those baselines the hashes stored in the pins are used, unless a
    gate or a receipt accepted the change.
    """

    def __init__(
        self, result: GateResult, store: Store, gauge_set: GaugeSet, candidate: VariantProfile, baseline: Baseline
    ) -> None:
        self._result, self._store, self._gauge_set, self._candidate = result, store, gauge_set, candidate
        self._loaded = gauge_set.loaded
        self._outward = candidate.outward
        self._tool_hashes = dict(self._outward)
        """What an acceptance covers: the code, and the edited data files once `add_findings` has found them."""
        self._accepted_tools: set[str] = set()
        self._judges = hash_judges(gauge_set)
        self._gauge_hashes = {name: digest + self._judges[name] for name, digest in candidate.digests.items()}
        self._history = ReleaseHistory(store.db, self._loaded.settings)
        self._uses_pins = baseline.identity.kind in ("recordings", "program")
        variant = None if baseline.identity.kind == "recordings" else baseline.variant
        self._baseline = variant.profile if variant else None

    def accept_tools(self, names: Sequence[str]) -> None:
        """Accept the changes of the outward tools in `names`. Raise `WhipError` if there is no such tool."""
        self._accepted_tools.update(names)
        for name in names:
            if name not in self._outward:
                message = f"--accept-tool-change {name}: the candidate has no outward tool or command of that name"
                raise WhipError(message, suggest_name(name, list(self._outward)))

    def add_findings(self, headers: Sequence[PinHeader]) -> None:
        """Add a finding for each change to an outward tool or a gauge that has not been accepted.

        Call this after the baseline's gauges were compared. `headers` are all pins of the workflow.
        """
        repository = ReceiptRepository(self._loaded.settings)
        receipts = [
            receipt
            for _, receipt in repository.iter_unverified(self._result.workflow)
            if not repository.find_revocation(receipt)
        ]
        self._add_tool_findings(headers, receipts)
        if self._uses_pins:
            digests = self._candidate.digests
            names = {name for header in headers if header.definitions for name in header.definitions.judges}
            approved = {
                name
                for receipt in receipts
                if not self._loaded.files.find_changed_paths(receipt.judge_code or {})
                for name in names
                if receipt.gauges.get(name) == digests.get(name)
                and (name in digests or name in receipt.accepted_gauge_changes)
            }
            recorded = (header.definitions.judge_files for header in headers if header.definitions)
            edited_files = self._find_edited_files(recorded, self._result.basis.judge_reads)
            self._extend_hashes(self._gauge_hashes, edited_files)
            self._add_gauge_findings(headers, approved, edited_files)

    def save_acceptances(self) -> None:
        """Store the accepted changes of an unfiltered gate that passed, so that later gates need not repeat them."""
        result, candidate = self._result, self._candidate
        if result.passed and not result.filters:
            gauges = [("gauge", name, self._gauge_hashes.get(name, "")) for name in result.accepted_gauge_changes]
            tools = [("tool", name, self._tool_hashes[name]) for name in self._accepted_tools]
            self._history.add_acceptances(result.workflow, candidate.version, {*gauges, *tools}, result.made_at)

    def _find_edited_files(self, recorded: Iterable[FileHashesByName], reads: Collection[str]) -> dict[str, list[str]]:
        """Return, by gauge or tool name, the data files whose current hash differs from one in `recorded`.

        A file that is not in `reads` is skipped: the code writes it and does not depend on it.
        """
        entries = {(name, *item) for by_name in recorded for name, files in by_name.items() for item in files.items()}
        edited = defaultdict[str, set[str]](set)
        for name, path, digest in entries:
            if path in reads and hash_data_file(self._loaded, path) != digest:
                edited[name].add(path)
        return {name: sorted(paths) for name, paths in edited.items()}

    def _extend_hashes(self, hashes: dict[str, str], edited_files: dict[str, list[str]]) -> None:
        for name in hashes.keys() & edited_files.keys():
            hashes[name] += compute_hash([hash_data_file(self._loaded, path) for path in edited_files[name]])

    def _add_tool_findings(self, headers: Sequence[PinHeader], receipts: Sequence[Receipt]) -> None:
        result, current, reads = self._result, self._outward, self._result.basis.reads
        recorded = (header.definitions.outward_files for header in headers if header.definitions and self._uses_pins)
        edited_files = self._find_edited_files(recorded, reads)
        self._extend_hashes(self._tool_hashes, edited_files)
        approved = {
            (name, digest)
            for receipt in receipts
            for name, digest in receipt.outward.items()
            if all(receipt.reads.get(path) == reads[path] for path in edited_files.get(name, ()))
        }
        sources: dict[str, str] = {}
        if self._uses_pins and (unapproved := {name for name, _ in current.items() - approved}):
            changes = find_tool_changes(self._store, self._loaded, headers)
            sources = dict.fromkeys(unapproved & {*changes.changed, *edited_files}, "the pins were recorded")
            acceptances = self._history.list_acceptances(result.workflow)
            self._accepted_tools.update(
                name for name in sources if ("tool", name, self._tool_hashes[name]) in acceptances
            )
            if changes.unknown_pin_count and unapproved - {*self._accepted_tools, *sources}:
                message = (
                    f"{changes.unknown_pin_count:,} format 1 pins do not record their outward tools, so an edit of "
                    "one cannot be detected; pass --baseline REVISION, or pin again"
                )
                result.findings.append(Finding("tools", "warning", self._candidate.program, 1, "tool-unknown", message))
                result.needs_review = True
        if self._baseline:
            unchanged = self._hash_baseline_tools(self._baseline, receipts)
            baseline_files = self._find_edited_files([self._baseline.outward_files], reads)
            sources |= {name: "the baseline" for name, _ in current.items() - unchanged}
            sources |= dict.fromkeys(baseline_files.keys() & current.keys(), "the baseline")
            edited_files |= baseline_files
        result.findings += (
            self._build_tool_finding(name, sources[name] + _format_files(edited_files.get(name)))
            for name in sorted(sources)
        )

    def _hash_baseline_tools(self, baseline: VariantProfile, receipts: Sequence[Receipt]) -> set[tuple[str, str]]:
        """Return the name and hash of each outward tool and command of `baseline`.

        Its receipts are preferred: a baseline may share a sibling package with the candidate, and so its edits.
        """
        own_receipts = (receipt for receipt in receipts if receipt.version == baseline.version)
        return {item for receipt in own_receipts for item in receipt.outward.items()} or set(baseline.outward.items())

    def _build_tool_finding(self, name: str, source: str) -> Finding:
        tools = (workflow.tools.get(name) for workflow in self._loaded.reachable_workflows)
        location = next(filter(None, tools), self._loaded.workflow).location
        is_accepted = name in self._accepted_tools
        message = f"outward `{name}` is new or edited since {source}, and a gate never executes it; "
        message += "accepted by name" if is_accepted else f"test it, then pass --accept-tool-change {quote(name)}"
        severity: Severity = "info" if is_accepted else "error"
        return Finding("tools", severity, location.file, location.line, TOOL_CHANGED + name, message)

    def _add_gauge_findings(
        self, headers: Sequence[PinHeader], approved: set[str], edited_files: dict[str, list[str]]
    ) -> None:
        result, digests = self._result, self._gauge_hashes
        acceptances = self._history.list_acceptances(result.workflow)
        for name, rule, message in self._iter_gauge_changes(headers, edited_files):
            reported = {finding.rule for finding in result.findings if finding.severity != "warning"}
            if name in approved or not reported.isdisjoint((f"{rule}:{name}", f"judge-lost:{name}")):
                continue
            if ("gauge", name, digests.get(name, "")) in acceptances and name not in result.accepted_gauge_changes:
                result.accepted_gauge_changes += (name,)
            location = self._candidate.gauges.get(name) or GaugeInfo("", Scale(), False, self._candidate.program, 1)
            finding = build_change_finding(name, location, result.accepted_gauge_changes, "error", rule, message)
            result.findings = [*(other for other in result.findings if other.rule != finding.rule), finding]

    def _iter_gauge_changes(
        self, headers: Sequence[PinHeader], edited_files: dict[str, list[str]]
    ) -> Iterator[tuple[str, str, str]]:
        """Yield (gauge name, finding rule, message) for each dropped gauge, changed judge or lowered bar.

        The candidate is compared with the pins in `headers`. A judge that the baseline applies itself is skipped.
        """
        definitions = [header.definitions for header in headers if header.definitions]
        judges, applied = self._judges, self._baseline.gauges if self._baseline else {}
        for name, judge in sorted({item for recorded in definitions for item in recorded.judges.items()}):
            if name in self._gauge_set.unidentified_gauges or (name in applied and applied[name].judge == judge):
                continue
            if name not in judges:
                yield name, "gauge-dropped", "the pins were made with this gauge, and the candidate lacks it"
            elif judges[name] != judge:
                yield name, "judge-changed", _JUDGE_CHANGED
        for name in sorted(edited_files.keys() & judges.keys()):
            yield name, "judge-changed", _JUDGE_CHANGED + _format_files(edited_files[name])
        for name, bar in dict.fromkeys(item for recorded in definitions for item in recorded.bars.items()):
            if name in judges and not implies_bar(self._gauge_set.scales[name].bar, bar):
                yield name, "bar-lowered", f"the pins were made with the stricter bar `{format_bar(bar)}`"


def _format_files(paths: Sequence[str] | None) -> str:
    return f" (it reads the edited {', '.join(paths)})" if paths else ""
