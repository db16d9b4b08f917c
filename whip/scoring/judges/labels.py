"""The judge that looks verdicts up in a file."""

import posixpath
from typing import Any

from whip.effects.budget import Budget
from whip.errors import WhipError
from whip.loader.dependencies.file_hashes import compute_hash
from whip.loader.program_loader import LoadedProgram
from whip.program import spec
from whip.schema.types import Json
from whip.scoring.judge_input import JudgeInput
from whip.scoring.judges.base import Judge
from whip.scoring.readings import Reading, parse_answer


class LabelsJudge(Judge):
    reads_label = False

    def __init__(self, declared: spec.LabelsJudge, location: spec.SourceLocation, loaded: LoadedProgram) -> None:
        root, self._path = loaded.settings.root, declared.path
        sibling_path = root / posixpath.dirname(location.file) / declared.path
        try:
            text = (sibling_path if sibling_path.exists() else root / declared.path).read_text(encoding="utf-8-sig")
            self._verdicts = _parse_labels(text)
        except OSError as error:
            raise WhipError(f"cannot read {declared.path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            hint = 'write UTF-8 JSON such as {"login-case": true, "refund-case": {"ok": false, "reason": "…"}}'
            raise WhipError(f"{declared.path} is not a file of labels: {error}", hint) from None
        self.identity = compute_hash(repr(sorted(self._verdicts.items())))

    def get_skip_reason(self, pin_name: str | None, expected: Json) -> str | None:
        return None if self._verdicts.get(pin_name) is not None else f"{self._path} has no verdict on it"

    async def evaluate_run(self, judge_input: JudgeInput, inputs: dict[str, Json], budget: Budget | None) -> Reading:
        # "skipped" would let a program pass by changing only the outputs that are labelled as wrong.
        if not judge_input.as_recorded:
            return Reading("missing", reason=f"its output is not the one that {self._path} describes")
        return parse_answer(self._verdicts[judge_input.pin_name])


def _parse_labels(text: str) -> dict[str | None, Json]:
    import json

    def build_unique_dict(pairs: list[tuple[Any, Json]]) -> dict[Any, Json]:
        verdicts: dict[str, Json] = {}
        for name, verdict in pairs:
            if verdicts.setdefault(name, verdict) != verdict:
                raise ValueError(f"`{name}` is given twice, with different verdicts")
        return verdicts

    labels = json.loads(text, object_pairs_hook=build_unique_dict)
    if isinstance(labels, list) and all(isinstance(row, dict) and type(row.get("scenario")) is str for row in labels):
        return build_unique_dict([(row["scenario"], row) for row in labels])
    if not isinstance(labels, dict):
        raise ValueError("it must map each pin's name to a verdict")
    return labels
