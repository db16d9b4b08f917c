"""The keywords of WhippleScript features that whip does not support, with the feature name for each error message."""

_LABELS = "information-flow labels"
_REGIONS = "`during` and `until` regions"

UNSUPPORTED_DECLARATIONS = {
    "tracker": "trackers",
    "queue": "trackers",
    "lease": "leases",
    "counter": "counters",
    "ledger": "ledgers",
    "channel": "channels",
    "source": "sources",
    "file": "file stores",
    "memory": "memory pools",
    "grant": "access grants",
    "access": "access grants",
    "package": "packages",
    "script": "named scripts",
    "label": _LABELS,
    "redact": "`redact` statements",
    "during": _REGIONS,
    "until": _REGIONS,
}

UNSUPPORTED_STATEMENTS = {
    **UNSUPPORTED_DECLARATIONS,
    **dict.fromkeys(("file", "claim", "finish"), "trackers"),
    "acquire": "leases",
    **dict.fromkeys(("release", "renew"), "leases and trackers"),
    "consume": "counters",
    "append": "ledgers",
    "send": "channels",
    **dict.fromkeys(("read", "write", "import", "export"), "file stores"),
    **dict.fromkeys(("recall", "learn", "curate"), "memory pools"),
    **dict.fromkeys(("declassify", "endorse"), _LABELS),
}
