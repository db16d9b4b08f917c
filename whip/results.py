"""The result types of `Project` methods, re-exported for type annotations."""

from whip.api.doctor import Diagnosis
from whip.api.labels import Labelled
from whip.api.programs import CheckResult
from whip.api.redaction import Redacted
from whip.experiments.agreement import Agreement
from whip.experiments.case_result import Case
from whip.experiments.reviews import Review, ReviewCase
from whip.experiments.settle import PendingReview, Settlement
from whip.experiments.suppose import Comparison, Supposition
from whip.gate.findings import Finding
from whip.gate.model_comparison import ModelComparison
from whip.gate.result import GateResult
from whip.history.conversation import Conversation
from whip.improve.results import Campaign, Candidate
from whip.live_scores.backfill import Sampled
from whip.live_scores.gauge_summary import GaugeRow
from whip.maintenance.verification import Verification
from whip.monitoring.claim_evaluation import ClaimsReport
from whip.monitoring.flag_policy import Reconciled
from whip.pins.builder import Corpus, Pinned
from whip.receipts.release_files import Release
from whip.receipts.repository import Trust
from whip.release.service import Approval, Released
from whip.report.diff import Difference
from whip.report.html.view_model import Report
from whip.report.terminal.maintenance import Forgotten, Pruned
from whip.runtime.views import EffectView, FactView, LogEntry, Run, RunSummary
from whip.store.copy import Copied
from whip.store.tables.flags import Flag, FlagClass
from whip.testing.results import SuiteResult
from whip.traces.importer import Imported

__all__ = [
    "Agreement",
    "Approval",
    "Campaign",
    "Candidate",
    "Case",
    "CheckResult",
    "ClaimsReport",
    "Comparison",
    "Conversation",
    "Copied",
    "Corpus",
    "Diagnosis",
    "Difference",
    "EffectView",
    "FactView",
    "Finding",
    "Flag",
    "FlagClass",
    "Forgotten",
    "GateResult",
    "GaugeRow",
    "Imported",
    "Labelled",
    "LogEntry",
    "ModelComparison",
    "PendingReview",
    "Pinned",
    "Pruned",
    "Reconciled",
    "Redacted",
    "Release",
    "Released",
    "Report",
    "Review",
    "ReviewCase",
    "Run",
    "RunSummary",
    "Sampled",
    "Settlement",
    "SuiteResult",
    "Supposition",
    "Trust",
    "Verification",
]
