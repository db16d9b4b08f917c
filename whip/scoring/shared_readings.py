"""Gives equal regenerations of a pin the same reading from a model judge, whichever versions made them."""

from whip.history.ids import compute_input_hash
from whip.runtime.run_manager import RunManager
from whip.scoring.gauge_set import GaugeSet
from whip.scoring.judge_input import JudgeInput
from whip.scoring.readings import Reading, decode_reading, encode_text
from whip.store.backends.base import Statement
from whip.store.tables import answers


class SharedReadings:
    """Lets regenerations of one pin reuse a model judge's reading when the judge would see identical data.

    `pin` is the pin's checksum. A gauge with `inputs` is excluded, because its judge sees more than the run's record.
    """

    def __init__(self, gauge_set: GaugeSet, judge_input: JudgeInput, pin: str, sample_id: str) -> None:
        self._scope, self._run = (pin, sample_id), judge_input.run_tree.run
        record_hash = compute_input_hash([judge_input.build_record({}), judge_input.failure])
        self._keys = {
            name: compute_input_hash([gauge_set.ids[name], record_hash])
            for name in gauge_set.model_judges
            if not (gauge := gauge_set.gauges[name]).inputs
            and (not gauge.on or judge_input.run_tree.has_fired(gauge.on))
        }

    async def load_readings(self, run_manager: RunManager) -> dict[str, Reading]:
        call_store, db = run_manager.writer.call_store, run_manager.store.db
        rows = {name: await call_store(answers.get_answer, db, *self._scope, key) for name, key in self._keys.items()}
        return {name: decode_reading(row.outcome) for name, row in rows.items() if row}

    def build_statement(self, gauge: str, reading: Reading) -> Statement | None:
        """Return the SQL statement that stores `reading` for reuse, or None if it is unscored or not shareable."""
        if gauge not in self._keys or reading.status != "scored":
            return None
        row = answers.StoredAnswer(*self._scope, self._keys[gauge], "", self._run, 0, encode_text(reading))
        return answers.save_answer(row)
