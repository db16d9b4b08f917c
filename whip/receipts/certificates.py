"""The bars that gates have certified, from receipts and from the store. Drift detection monitors them."""

from collections.abc import Iterator

import msgspec

from whip.receipts.repository import Certificate, ReceiptRepository
from whip.store.backends.base import Database
from whip.store.tables import releases

_STEP = "certificates"


def save_certificates(
    db: Database, workflow: str, version: str, certificates: dict[str, Certificate], timestamp: int
) -> None:
    """Store the `certificates` of a gate, by gauge name, in addition to those of the version's earlier gates."""
    if certificates:
        merged = _load_stored(db, workflow, version) | certificates
        releases.add_step(db, workflow, version, _STEP, timestamp, msgspec.json.encode(merged).decode())


def iter_certificates(
    db: Database, receipts: ReceiptRepository, workflow: str, version: str
) -> Iterator[tuple[str, Certificate, str]]:
    """Yield the gauge name, the certificate and its source (a receipt's path or "the gate") for `version`."""
    for file, receipt in receipts.iter_unverified(workflow, version):
        yield from ((gauge, certificate, file) for gauge, certificate in receipt.certificates.items())
    yield from ((gauge, certificate, "the gate") for gauge, certificate in _load_stored(db, workflow, version).items())


def _load_stored(db: Database, workflow: str, version: str) -> dict[str, Certificate]:
    detail = releases.get_latest_step(db, _STEP, workflow, version)
    return msgspec.json.decode(detail or "{}", type=dict[str, Certificate])
