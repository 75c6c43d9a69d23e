"""The stored analysis of one time range, which all collectors of a store compute together.

Each cohort has a row in `analyses`. A collector locks the row of a stale cohort, analyzes the cohort and
stores the result in that transaction. Other collectors skip locked rows, and the lock of a killed
collector ends with its connection, so the database does all of the scheduling.
"""

import logging
import time
from collections.abc import Generator, Iterator, Sequence
from importlib.metadata import version
from itertools import batched
from typing import Any, NamedTuple

import msgspec
import numpy as np
from sqlalchemy import ColumnElement, Connection, func, select

from collector.analysis.cohorts import Cohort, CohortKey, compute_hash, plan_cohorts
from collector.analysis.fleet_analysis import FleetAnalysis, GroupAnalysis, analyze_cohort, merge_analyses
from collector.analysis.group_modes import load_group_sketch, save_group_sketch
from collector.parameters import REFRESH
from collector.store.database import Store, build_upsert
from collector.store.schema import analyses
from collector.time_range import TimeRangeQuery

log = logging.getLogger(__name__)

ALL_TIME = TimeRangeQuery()

# Collectors of different releases keep separate results, because their encodings can differ.
_RELEASE = version("edgesketch")
_COHORTS_PER_MERGE = 32
_IS_UNFINISHED = analyses.c.structure == ""


class _StoredState(NamedTuple):
    structure: str
    """Empty until the first result is stored."""
    version: str
    analyzed_s: float
    cost_s: float


class SharedAnalysis:
    """One collector's copy of the results for `query`. Only changed cohorts are analyzed or loaded again."""

    def __init__(self, store: Store, query: TimeRangeQuery) -> None:
        self._store, self._query = store, query
        self._range_key = _encode_range_key(query)
        self._results: dict[CohortKey, tuple[float, FleetAnalysis]] = {}
        self._structures: dict[CohortKey, str] = {}
        self.analysis: FleetAnalysis | None = None
        """The latest merged results."""
        self.is_stale = False
        """Whether the last refresh left changed cohorts for later, because of their cooldown."""
        self.analysis_cost_s = 0.0
        """The CPU time of the cohorts that this collector analyzed in the last refresh."""

    def refresh_results(self) -> Iterator[bool]:
        """Update `analysis` in steps. Yield True after each cohort, and False while waiting for others."""
        started_s, time_range, self.analysis_cost_s = time.time(), self._query.parse(), 0.0
        with self._store.begin_read() as connection:
            cohorts, states = plan_cohorts(connection), self._read_states(connection)
        # A relative range such as "1d" changes with time even if the store does not.
        bounds = [bound and bound // REFRESH.max_age_s for bound in (time_range.since_s, time_range.until_s)]
        cohorts = [cohort._replace(version=compute_hash(cohort.version, bounds)) for cohort in cohorts]
        self._delete_obsolete_rows(
            states.keys() - {cohort.key for cohort in cohorts}, is_new_range=not states
        )
        changed = [
            state
            for cohort in cohorts
            if (state := states.get(cohort.key)) and state.version != cohort.version
        ]
        cost_s = sum(state.cost_s for state in changed)
        fresh_s = started_s - REFRESH.cooldown_factor * cost_s * (cost_s >= REFRESH.min_cooldown_cost_s)
        self.is_stale = any(state.analyzed_s >= fresh_s for state in changed)
        divided_ids = {cohort.key.group_id for cohort in cohorts if cohort.key.number}
        leads = {
            each.key: each for each in cohorts if each.key.group_id in divided_ids and not each.key.number
        }
        yield from self._complete_cohorts(list(leads.values()), fresh_s)
        cohorts = [self._add_mode_ids(cohort) if cohort.key.number else cohort for cohort in cohorts]
        structures = {cohort.key: cohort.structure for cohort in cohorts}
        others = [cohort for cohort in cohorts if cohort.key not in leads]
        # Old and new results of equal structure can be merged, which frees the old ones during the refresh.
        batch_size = _COHORTS_PER_MERGE if structures == self._structures else max(len(others), 1)
        for batch in list(batched(others, batch_size, strict=False)) or [()]:
            yield from self._complete_cohorts(batch, fresh_s)
            self._results = {key: self._results[key] for key in structures}
            self.analysis = merge_analyses(time_range, [result for _, result in self._results.values()])
        self._structures = structures

    def _complete_cohorts(self, cohorts: Sequence[Cohort], fresh_s: float) -> Generator[bool]:
        """Load a result for each of `cohorts` that is current, or was analyzed at `fresh_s` or later."""
        while cohorts:
            with self._store.begin_read() as connection:
                states = self._read_states(connection)
                pending = [
                    cohort for cohort in cohorts if not _is_usable(states.get(cohort.key), cohort, fresh_s)
                ]
                for key in {cohort.key for cohort in cohorts} - {cohort.key for cohort in pending}:
                    self._load_result(connection, key, states[key])
            if missing := [cohort.key for cohort in pending if cohort.key not in states]:
                self._insert_rows(missing)
                cohorts = pending
                continue
            cohorts = []
            for cohort in pending:
                if self._claim_and_analyze(cohort, states[cohort.key]):
                    yield True
                else:
                    cohorts.append(cohort)
            if cohorts:
                yield False

    def _claim_and_analyze(self, cohort: Cohort, state: _StoredState) -> bool:
        """Return False if another collector has locked the row of `cohort`, or changed it from `state`."""
        is_row = self._match_row(cohort.key)
        unchanged = select(analyses.c.cohort).where(is_row, analyses.c.analyzed_s == state.analyzed_s)
        with self._store.claim_row(unchanged) as begin_write:
            if begin_write is None:
                return False
            analyzed_s, started_s = time.time(), time.thread_time()
            with self._store.begin_read() as connection:
                result = analyze_cohort(connection, self._query.parse(), cohort, self._get_lead(cohort.key))
            cost_s = time.thread_time() - started_s
            state = _StoredState(cohort.structure, cohort.version, analyzed_s, cost_s)
            values = state._asdict() | {"result": _ENCODER.encode(result)}
            with begin_write() as connection:
                connection.execute(analyses.update().where(is_row).values(values))
        if self._query == ALL_TIME and not cohort.key.number:
            self._save_changed_sketches(result)
        self._results[cohort.key] = analyzed_s, result
        log.debug("Analyzed %s for %s in %.2f s.", cohort.key, self._query, cost_s)
        self.analysis_cost_s += cost_s
        return True

    def _get_lead(self, key: CohortKey) -> GroupAnalysis | None:
        """Return the analysis whose modes the cohort `key` uses, or None if it finds its own."""
        return self._results[key._replace(number=0)][1].groups.get(key.group_id) if key.number else None

    def _add_mode_ids(self, cohort: Cohort) -> Cohort:
        lead = self._get_lead(cohort.key)
        mode_ids = lead and sorted(mode.id for mode in lead.summary.modes)
        return cohort._replace(structure=compute_hash(cohort.structure, mode_ids))

    def _save_changed_sketches(self, result: FleetAnalysis) -> None:
        for group_id, group in result.groups.items():
            if (sketch := group.sketch) is None:
                continue
            with self._store.begin_read() as connection:
                saved = load_group_sketch(connection, group_id)
            if (
                saved is None
                or saved.catalogue.ids != sketch.catalogue.ids
                or saved.readings * REFRESH.sketch_save_growth < sketch.readings
            ):
                save_group_sketch(self._store, group_id, sketch)

    def _match_row(self, key: CohortKey) -> ColumnElement[bool]:
        is_cohort = (analyses.c.group_id == key.group_id) & (analyses.c.cohort == key.number)
        return (analyses.c.range_key == self._range_key) & is_cohort

    def _read_states(self, connection: Connection) -> dict[CohortKey, _StoredState]:
        query = select(*analyses.c["group_id", "cohort", *_StoredState._fields])
        rows = connection.execute(query.filter_by(range_key=self._range_key))
        return {CohortKey(*row[:2]): _StoredState(*row[2:]) for row in rows}

    def _load_result(self, connection: Connection, key: CohortKey, state: _StoredState) -> None:
        if key not in self._results or self._results[key][0] != state.analyzed_s:
            encoded = connection.execute(select(analyses.c.result).where(self._match_row(key))).scalar_one()
            self._results[key] = state.analyzed_s, _DECODER.decode(encoded)

    def _insert_rows(self, keys: Sequence[CohortKey]) -> None:
        shared = {"range_key": self._range_key, "result": b""} | _StoredState(
            "", "", time.time(), 0
        )._asdict()
        with self._store.begin_write() as connection:
            rows = [shared | {"group_id": key.group_id, "cohort": key.number} for key in keys]
            connection.execute(build_upsert(connection, analyses).on_conflict_do_nothing(), rows)

    def _delete_obsolete_rows(self, keys: set[CohortKey], *, is_new_range: bool) -> None:
        """Delete the rows of `keys`, and for a new range those of the least recently analyzed ranges."""
        if not keys and not is_new_range:
            return
        oldest = (
            select(analyses.c.range_key)
            .where(analyses.c.range_key != _encode_range_key(ALL_TIME))
            .group_by(analyses.c.range_key)
            .order_by(func.max(analyses.c.analyzed_s).desc())
            .offset(REFRESH.max_stored_ranges - 1)
        )
        with self._store.begin_write() as connection:
            for key in sorted(keys):
                connection.execute(analyses.delete().where(self._match_row(key)))
            if is_new_range:
                connection.execute(analyses.delete().where(analyses.c.range_key.in_(oldest)))


def read_unfinished_queries(connection: Connection) -> list[TimeRangeQuery]:
    """Return the ranges that some collector has begun, and that have cohorts with no result yet."""
    keys = connection.execute(select(analyses.c.range_key).where(_IS_UNFINISHED).distinct()).scalars()
    decoded = (msgspec.json.decode(key) for key in keys)
    return [TimeRangeQuery(*fields) for release, fields in decoded if release == _RELEASE]


def _encode_range_key(query: TimeRangeQuery) -> str:
    return msgspec.json.encode((_RELEASE, query)).decode()


def _is_usable(state: _StoredState | None, cohort: Cohort, fresh_s: float) -> bool:
    if state is None or state.structure != cohort.structure:
        return False
    return state.version == cohort.version or fresh_s <= state.analyzed_s <= time.time() + REFRESH.max_age_s


def _encode_array(array: np.ndarray[Any, Any]) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def _decode_array(_: type, fields: Any) -> np.ndarray[Any, Any]:
    dtype, shape, data = fields
    return np.frombuffer(data, dtype).reshape(shape)


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_encode_array)
_DECODER = msgspec.msgpack.Decoder(FleetAnalysis, dec_hook=_decode_array)
