"""Makes one MLflow run equal to its record.

MLflow can change and delete a tag, but can only add to a run's params and metrics, and cannot move a run to
another experiment. So a run that holds a figure which the record lacks is deleted and logged afresh.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, Literal

from pipeline.tracking.client import describe_failure
from pipeline.tracking.destination import ID_TAG, KIND_TAG, Destination
from pipeline.tracking.ownership import HOME_TAG, home_id
from pipeline.tracking.records import MAX_KEY, MEASURED, OPEN_TAG_PREFIXES, RunRecord, mlflow_texts

PARENT_TAG = "mlflow.parentRunId"
FINISHED = "FINISHED"

_NAME_TAG = "mlflow.runName"
_FIGURES_TAG = "stagewise.figures"
"""A hash of the params and metrics, so that an unchanged run costs no look at its metrics' history."""
_MEASURED_BY_TAG = f"{MEASURED}in_home"

Run = Any
"""An mlflow.entities.Run."""
Outcome = Literal["added", "updated", "unchanged"]


class RunWriter:
    def __init__(self, client: Any, destination: Destination, notify: Callable[[str], None]) -> None:
        self._client, self._destination, self._notify = client, destination, notify

    def write(
        self, record: RunRecord, known: Sequence[Run], experiment_id: str, parent_id: str | None = None
    ) -> tuple[str, Outcome]:
        """`known` are the runs that have the record's id, the one to keep first. Returns the run's id."""
        run = known[0] if known else None
        record = self._with_whose_measurements(record, run)
        tags, figures = _tags(record, parent_id), _figures_hash(record)
        was_finished = run is not None and run.info.status == FINISHED
        started_ms = milliseconds(record.started_at)
        is_stale = run is not None and (
            run.info.experiment_id != experiment_id
            or (run.data.tags.get(_FIGURES_TAG) != figures and self._contradicts(run, record))
        )
        if run is None or is_stale:
            run = self._create(record, tags, experiment_id, replacing=run)
        run_id, is_open = run.info.run_id, run.info.status != FINISHED
        changed, removed = _tag_changes(run.data.tags, tags | {_FIGURES_TAG: figures})
        if is_open:
            self._log_batch(run, record, changed)
        # Of a finished run the tags come last, so that an interrupted update is still seen to be needed.
        has_files = (is_open or changed or removed) and self._log_artifacts(run_id, record)
        if changed and not is_open:
            self._log_batch(run, record, changed)
        for key in removed:
            self._client.delete_tag(run_id, key)
        if is_open and has_files:
            self._client.set_terminated(run_id, FINISHED, started_ms)
        for double in known[1:] if was_finished else ():
            self._client.delete_run(double.info.run_id)
        if not was_finished:
            return run_id, "added"
        return run_id, "updated" if is_open or changed or removed else "unchanged"

    def _with_whose_measurements(self, record: RunRecord, run: Run | None) -> RunRecord:
        """On a shared server, a home without measured runs of a candidate leaves another home's there."""
        if record.kind != "candidate" or self._destination.uri is None:
            return record
        ours = home_id(self._destination.home)
        if any(value for key, value in record.tags.items() if key.startswith(MEASURED)):
            return replace(record, tags={**record.tags, _MEASURED_BY_TAG: ours})
        if run is None or run.data.tags.get(_MEASURED_BY_TAG, ours) == ours:
            return replace(record, tags={**record.tags, _MEASURED_BY_TAG: None})
        return replace(
            record,
            metrics={key: value for key, value in record.metrics.items() if not key.startswith(MEASURED)},
            tags={key: value for key, value in record.tags.items() if not key.startswith(MEASURED)},
        )

    def _contradicts(self, run: Run, record: RunRecord) -> bool:
        params, curves = mlflow_texts(record.params), record.curves()
        if any(params.get(key, value) != value for key, value in run.data.params.items()):
            return True
        for name in run.data.metrics.keys() & curves.keys():
            curve = curves[name]
            if list(curve) == [0] and not name.startswith(MEASURED):
                points = [(0, run.data.metrics[name])]
            else:
                history = self._client.get_metric_history(run.info.run_id, name)
                points = [(each.step, each.value) for each in history]
            if not all(math.isclose(curve.get(step, math.nan), value) for step, value in points):
                return True
        return False

    def _create(
        self, record: RunRecord, tags: Mapping[str, str | None], experiment_id: str, replacing: Run | None
    ) -> Run:
        first: dict[str, str | None] = {HOME_TAG: home_id(self._destination.home)}
        if replacing is not None:
            # Tags that were added in MLflow's UI move to the new run.
            first |= {key: text for key, text in replacing.data.tags.items() if key != _FIGURES_TAG}
            self._client.delete_run(replacing.info.run_id)
        kept = {key: text for key, text in first.items() if not key.startswith(OPEN_TAG_PREFIXES)} | dict(
            tags
        )
        present = {key: text for key, text in kept.items() if text is not None}
        return self._client.create_run(experiment_id, milliseconds(record.started_at), present)

    def _log_batch(self, run: Run, record: RunRecord, tags: Mapping[str, str]) -> None:
        from mlflow.entities import Metric, Param, RunTag

        time_ms, params = milliseconds(record.started_at), mlflow_texts(record.params)
        has_figures = run.info.status == FINISHED and _FIGURES_TAG not in tags
        curves = {} if has_figures else record.curves()
        self._client.log_batch(
            run.info.run_id,
            [Metric(name, value, time_ms, step) for name in curves for step, value in curves[name].items()],
            [
                Param(key, text)
                for key, text in params.items()
                if text is not None and key not in run.data.params
            ],
            [RunTag(*pair) for pair in tags.items()],
        )

    def _log_artifacts(self, run_id: str, record: RunRecord) -> bool:
        """A server's artifact store can be out of reach while the server is fine; the figures still go in."""
        for name, make_text in record.artifacts.items():
            try:
                self._client.log_text(run_id, make_text(), name)
            except Exception as error:  # S3, GCS and Azure each raise errors of their own.
                cause = describe_failure(error, self._destination)
                self._notify(f"Warning: {name} of {record.kind} {record.key} is not logged. MLflow {cause}")
                return False
        return True


def _tags(record: RunRecord, parent_id: str | None) -> dict[str, str | None]:
    ours = {ID_TAG: record.id, KIND_TAG: record.kind, _NAME_TAG: record.name[:MAX_KEY], PARENT_TAG: parent_id}
    return mlflow_texts(record.tags) | ours | ({"mlflow.user": record.author} if record.author else {})


def _tag_changes(
    has: Mapping[str, str], wanted: Mapping[str, str | None]
) -> tuple[dict[str, str], list[str]]:
    """The tags to set, and those to delete."""
    changed = {key: text for key, text in wanted.items() if text is not None and has.get(key) != text}
    ours = (key for key in has if key in wanted or key.startswith(OPEN_TAG_PREFIXES))
    return changed, [key for key in ours if wanted.get(key) is None]


def _figures_hash(record: RunRecord) -> str:
    curves = {name: curve for name, curve in record.curves().items() if curve}
    return sha256(json.dumps([mlflow_texts(record.params), curves], sort_keys=True).encode()).hexdigest()[:16]


def milliseconds(moment: datetime) -> int:
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)
