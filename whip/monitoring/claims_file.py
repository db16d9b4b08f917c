"""Reads and appends to the claims file, `improvements.yml`. Users edit it, so its existing text is preserved."""

import os
import re
from collections.abc import Callable, Iterator
from math import isfinite
from pathlib import Path

import yaml
from msgspec import Struct, structs
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from whip.errors import WhipError
from whip.files import write_files

STATUSES = ("pending", "verified", "regressed", "abandoned")
DIRECTIONS = ("up", "down")
MAX_BYTES = 4 * 1024 * 1024

_NUMBER = r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?"
_EXPECTED_FIELDS = {
    "id": "a name",
    "metric": "a dotted path such as gauges.quality.mean",
    "baseline": "a finite number",
    "direction": "up or down",
    "status": "pending, verified, regressed or abandoned",
    "note": "a few words on what was changed",
}
_LAYOUT_HINT = "it must hold `improvements:` and then a list, such as `- {id: …, metric: …}`"


class Claim(Struct, frozen=True, omit_defaults=True):
    id: str
    metric: str
    baseline: float
    direction: str
    status: str
    note: str
    release: str | None = None
    """A prefix of the version that made the claim."""


class ClaimsFile:
    def __init__(self, path: Path, *, may_be_new: bool = False) -> None:
        self._path, self._name = path, str(path)
        self._text = "improvements:\n" if may_be_new and not os.path.lexists(path) else self._read_text()
        self._key, self._list = self._find_list(self._text)
        if not isinstance(self._list, SequenceNode) and not (may_be_new and self._list.value == ""):
            raise WhipError(f"{path}:{_get_line(self._key)}: `improvements` is not a list", "with no claims, write []")

    def parse_claims(self, get_metric_error: Callable[[str], str | None] = lambda metric: None) -> list[Claim]:
        """Return the claims in the file, or raise one `WhipError` that lists every invalid entry.

        `get_metric_error` validates the metric name of each pending claim.
        """
        claims, errors, first_use = [], [], dict[str, int]()
        for number, node in enumerate(self._list.value, 1):
            entry = _ClaimEntry(node)
            entry_errors = list(entry.iter_errors())
            name, metric = entry.get_text("id"), entry.get_text("metric")
            if name and first_use.setdefault(name, number) != number:
                entry_errors.append(f"`id` is a duplicate of entry {first_use[name]}'s; expected a unique id")
            if metric and entry.get_lowercase("status") not in STATUSES[1:] and (error := get_metric_error(metric)):
                entry_errors.append(f"`metric` {error}")
            location = f"{self._name}:{_get_line(node)}: entry {number}" + (f" (`{name[:80]}`)" if name else "")
            errors += [f"{location}: {error}" for error in entry_errors]
            if not entry_errors:
                claims.append(entry.to_claim())
        if errors:
            raise WhipError("\n".join(errors))
        return claims

    def render_with_claims(self, added: list[Claim]) -> str:
        """Return the file's text with `added` appended to the list, and everything else unchanged."""
        text, node = self._text, self._list
        newline = "\r\n" if "\r\n" in text else "\n"
        entries = [_format_claim(claim) for claim in added]
        if isinstance(node, SequenceNode) and node.flow_style and node.value:
            offset = _get_end_offset(node.value[-1])
            changed = text[:offset] + "".join(f", {entry}" for entry in entries) + text[offset:]
        else:
            if node.value:
                offset, indent = _get_end_offset(node.value[-1]), node.start_mark.column
            else:
                offset, indent = node.start_mark.index, self._key.start_mark.column + 2
                text = text[:offset] + re.sub(r"^\[\s*\]", "", text[offset:])
            rest_of_line = re.match(r"(?<!\n)[^\r\n]*", text[offset:]) if text[offset - 1] != "\n" else None
            offset = offset + rest_of_line.end() if rest_of_line else len(text[:offset].rstrip("\r\n"))
            lines = "".join(f"{newline}{' ' * indent}- {entry}" for entry in entries)
            changed = text[:offset] + lines + (text[offset:] or newline)
        if self._parse_valid_claims(changed) != [*self.parse_claims(), *added]:
            raise WhipError(f"cannot add to {self._name} without changing its layout", f"add by hand: - {entries[0]}")
        return changed

    def save_text(self, text: str) -> None:
        try:
            write_files({self._path: text.encode()})
        except OSError as error:
            raise WhipError(f"cannot write {self._name}: {error.strerror}") from None

    def _parse_valid_claims(self, text: str) -> list[Claim] | None:
        try:
            entries = [_ClaimEntry(node) for node in self._find_list(text)[1].value]
        except WhipError:
            return None
        return [entry.to_claim() for entry in entries if not any(entry.iter_errors())]

    def _read_text(self) -> str:
        try:
            if self._path.stat().st_size > MAX_BYTES:
                raise WhipError(f"{self._name} is over the limit of {MAX_BYTES:,} bytes")
            return self._path.read_bytes().decode()
        except FileNotFoundError:
            hint = "`whip release --claim` starts one, or name yours with --ledger"
            raise WhipError(f"the ledger {self._name} is missing", hint) from None
        except OSError as error:
            raise WhipError(f"cannot read {self._name}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise WhipError(f"{self._name} is not UTF-8 text", "save it as UTF-8") from None

    def _find_list(self, text: str) -> tuple[Node, Node]:
        """Return the key and value nodes of `improvements`.

        Nodes keep their position and source text, whereas YAML would load the id `no` as false and `1e3` as a string.
        """
        try:
            root = yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise WhipError(f"{self._name}:{line}: this is not YAML: {error.problem}") from None
        except yaml.YAMLError as error:
            raise WhipError(f"{self._name} is not YAML: {str(error).splitlines()[0]}") from None
        except RecursionError:
            raise WhipError(f"{self._name} is nested too deeply") from None
        pairs = root.value if isinstance(root, MappingNode) else []
        matches: list[tuple[Node, Node]] = [
            pair for pair in pairs if _get_scalar_text(pair[0]).lower() == "improvements"
        ]
        if len(matches) != 1:
            raise WhipError(
                f"{self._name} has {'more than one' if matches else 'no'} list `improvements`", _LAYOUT_HINT
            )
        return matches[0]


class _ClaimEntry:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._fields: dict[str, Node] = {}
        self._repeated: list[str] = []
        maps, seen = [node], set()
        for mapping in maps:  # `<<` merge keys extend `maps` during the iteration.
            if isinstance(mapping, MappingNode) and id(mapping) not in seen:
                seen.add(id(mapping))
                for key, value in mapping.value:
                    name = _get_scalar_text(key).lower()
                    if name == "<<":
                        maps += value.value if isinstance(value, SequenceNode) else [value]
                    elif self._fields.setdefault(name, value) is not value and mapping is node:
                        self._repeated.append(name)

    def get_text(self, field: str) -> str:
        return _get_scalar_text(self._fields.get(field))

    def get_lowercase(self, field: str) -> str:
        return self.get_text(field).lower()

    def iter_errors(self) -> Iterator[str]:
        if not isinstance(self._node, MappingNode):
            yield f"it is {_describe_node(self._node)}, not a map; expected a map with {', '.join(_EXPECTED_FIELDS)}"
            return
        is_valid = {
            "baseline": parse_number(self.get_text("baseline")) is not None,
            "direction": self.get_lowercase("direction") in DIRECTIONS,
            "status": self.get_lowercase("status") in STATUSES,
        }
        for field, expected in _EXPECTED_FIELDS.items():
            if not is_valid.get(field, self.get_text(field)):
                yield f"`{field}` is {_describe_node(self._fields.get(field))}; expected {expected}"
        yield from (f"`{field}` is given twice; expected it once" for field in self._repeated)

    def to_claim(self) -> Claim:
        get_text, get_lowercase = self.get_text, self.get_lowercase
        number, release = float(get_text("baseline")), get_lowercase("release") or None
        return Claim(
            get_text("id"),
            get_text("metric"),
            number,
            get_lowercase("direction"),
            get_lowercase("status"),
            get_text("note"),
            release,
        )


def parse_number(text: str) -> float | None:
    """Return `text` as a float, or None unless it is one finite number."""
    return float(text) if re.fullmatch(_NUMBER, text, re.ASCII) and isfinite(float(text)) else None


def _get_scalar_text(node: Node | None) -> str:
    if not isinstance(node, ScalarNode) or node.tag.endswith(":null"):
        return ""
    return str(node.value).encode(errors="replace").decode().strip()


def _describe_node(node: Node | None) -> str:
    if isinstance(node, ScalarNode):
        return repr(_get_scalar_text(node)[:60]) if _get_scalar_text(node) else "blank"
    return "missing" if node is None else "a list" if isinstance(node, SequenceNode) else "a map"


def _get_line(node: Node) -> int:
    return int(node.start_mark.line) + 1


def _get_end_offset(node: Node) -> int:
    """Return the offset at which the last value in `node` ends. A block's end mark would include trailing comments."""
    while isinstance(node, MappingNode | SequenceNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1]
    return int(node.end_mark.index)


def _format_claim(claim: Claim) -> str:
    baseline = int(claim.baseline) if claim.baseline % 1 == 0 else claim.baseline
    fields = structs.asdict(claim) | {"baseline": baseline}
    return yaml.safe_dump(fields, default_flow_style=True, sort_keys=False, width=10**9, allow_unicode=True).strip()
