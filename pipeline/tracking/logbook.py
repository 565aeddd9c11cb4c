"""Logs each record exactly once, by our ids.

MLflow has no unique keys and no transaction over a run. So the id is a tag given at creation, a run counts as
logged once it is FINISHED, and an unfinished one is completed in place. Processes of one home take turns by a
lock. Those of two homes cannot, so each looks again when it is done and deletes the doubles.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from pipeline.tracking.client import client_errors, connect, describe_failure
from pipeline.tracking.destination import ID_TAG, KIND_TAG, Destination
from pipeline.tracking.links import saved_view
from pipeline.tracking.records import RunRecord

EXPERIMENT_PREFIX = "stagewise/"

_PARENT_TAG = "mlflow.parentRunId"
_NAME_TAG = "mlflow.runName"
_FINISHED = "FINISHED"
_MAX_KEY, _MAX_VALUE = 240, 5000

Run = Any
"""An mlflow.entities.Run."""


class Logged(NamedTuple):
    experiment_id: str
    run_id: str
    new_runs: int


class Logbook:
    def __init__(self, client: Any, destination: Destination, notify: Callable[[str], None]) -> None:
        self._client, self.destination, self._notify = client, destination, notify

    def log(
        self,
        record: RunRecord,
        children: Sequence[RunRecord] = (),
        advance: Callable[[], None] = lambda: None,
    ) -> Logged:
        """Log a run, and a search's candidates in order."""
        with self._turn(record):
            # First, since restoring a deleted experiment brings its runs back.
            experiment_id = self._experiment_id(record.model)
            known = self._find(record)
            experiment_id = known[0].info.experiment_id if known else experiment_id
            parent_id, is_new = self._ensure(record, known, experiment_id)
            new = int(is_new)
            logged = self._candidates(record.key, [experiment_id]) if children else {}
            for child in children:
                new += self._ensure(child, logged.get(_id(child), []), experiment_id, parent_id)[1]
                advance()
            if new and self.destination.uri:
                self._delete_doubles(record, experiment_id)
        return Logged(experiment_id, parent_id, new)

    def logged_candidates(self, search_id: str) -> int:
        groups = self._candidates(search_id, self._experiment_ids())
        return sum(runs[0].info.status == _FINISHED for runs in groups.values())

    def first_logged(self, search_ids: Sequence[str]) -> tuple[str, str] | None:
        """The first of these searches that has a run: its experiment's id, and its own."""
        runs = self._search(self._experiment_ids(), f"tags.{KIND_TAG} = 'search'")
        experiments = {run.data.tags.get("search_id"): run.info.experiment_id for run in runs}
        return next(((experiments[each], each) for each in search_ids if each in experiments), None)

    def save_view(self, experiment_id: str, search_id: str) -> None:
        self._client.set_experiment_tag(experiment_id, *saved_view(search_id, _now_ms()))

    @contextmanager
    def _turn(self, record: RunRecord) -> Iterator[None]:
        lock = FileLock(self.destination.state / f"{_id(record).replace(':', '-')}.lock")
        try:
            lock.acquire(timeout=2)
        except Timeout:
            self._notify(f"Another process is logging {record.kind} {record.key}; waiting for it.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _ensure(
        self, record: RunRecord, known: Sequence[Run], experiment_id: str, parent_id: str | None = None
    ) -> tuple[str, bool]:
        tags = _texts(record.tags) | {
            ID_TAG: _id(record),
            KIND_TAG: record.kind,
            _NAME_TAG: record.name[:_MAX_KEY],
        }
        tags |= {_PARENT_TAG: parent_id} if parent_id else {}
        tags |= {"mlflow.user": record.author} if record.author else {}
        started_ms = _milliseconds(record.started_at)
        run = known[0] if known else self._client.create_run(experiment_id, started_ms, tags)
        run_id, is_new = run.info.run_id, run.info.status != _FINISHED
        changed = {key: value for key, value in tags.items() if run.data.tags.get(key) != value}
        if is_new or changed:
            params = {
                key: value for key, value in _texts(record.params).items() if key not in run.data.params
            }
            self._log_batch(run_id, record, params, changed)
        if is_new and self._log_artifacts(run_id, record):
            self._client.set_terminated(run_id, _FINISHED, started_ms)
        for double in known[1:] if not is_new else ():
            self._client.delete_run(double.info.run_id)
        return run_id, is_new

    def _log_batch(
        self, run_id: str, record: RunRecord, params: Mapping[str, str], tags: Mapping[str, str]
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        time_ms = _milliseconds(record.started_at)
        metrics = [
            Metric(_key(name), float(value), time_ms, step)
            for name, metric in record.metrics.items()
            for step, value in (metric.items() if isinstance(metric, Mapping) else [(0, metric)])
            if value is not None and math.isfinite(value)
        ]
        self._client.log_batch(
            run_id,
            metrics,
            [Param(*pair) for pair in params.items()],
            [RunTag(*pair) for pair in tags.items()],
        )

    def _log_artifacts(self, run_id: str, record: RunRecord) -> bool:
        """A server's artifact store can be out of reach while the server is fine; the figures still go in."""
        for name, make_text in record.artifacts.items():
            try:
                self._client.log_text(run_id, make_text(), name)
            except Exception as error:  # S3, GCS and Azure each raise errors of their own.
                cause = describe_failure(error, self.destination)
                self._notify(f"Warning: {name} of {record.kind} {record.key} is not logged. MLflow {cause}")
                return False
        return True

    def _delete_doubles(self, record: RunRecord, experiment_id: str) -> None:
        """Every process keeps the same run of several, so that two which clean up at once leave one."""
        parents = self._find(record)
        groups = [parents, *self._candidates(record.key, [experiment_id]).values()] if parents else []
        for kept, *doubles in groups:
            if kept is not parents[0] and kept.data.tags.get(_PARENT_TAG) != parents[0].info.run_id:
                self._client.set_tag(kept.info.run_id, _PARENT_TAG, parents[0].info.run_id)
            for double in doubles:
                # An unfinished one is still being written. Its writer will come here too.
                if double.info.status == _FINISHED:
                    self._client.delete_run(double.info.run_id)

    def _find(self, record: RunRecord) -> list[Run]:
        """In all our experiments, since a corrected label may have renamed the model."""
        runs = self._search(self._experiment_ids(), f"tags.`{ID_TAG}` = '{_id(record)}'")
        return sorted(runs, key=_preference)

    def _candidates(self, search_id: str, experiment_ids: Sequence[str]) -> dict[str, list[Run]]:
        groups = defaultdict(list)
        condition = f"tags.search_id = '{_safe(search_id)}' and tags.{KIND_TAG} = 'candidate'"
        for run in sorted(self._search(experiment_ids, condition), key=_preference):
            groups[run.data.tags.get(ID_TAG)].append(run)
        return groups

    def _search(self, experiment_ids: Sequence[str], condition: str) -> Iterator[Run]:
        if experiment_ids:
            yield from _pages(
                lambda token: self._client.search_runs(experiment_ids, condition, page_token=token)
            )

    def _experiment_ids(self) -> list[str]:
        condition = f"name LIKE '{EXPERIMENT_PREFIX}%'"
        pages = _pages(
            lambda token: self._client.search_experiments(filter_string=condition, page_token=token)
        )
        return [experiment.experiment_id for experiment in pages]

    def _experiment_id(self, model: str) -> str:
        name = (EXPERIMENT_PREFIX + model)[:_MAX_KEY]
        experiment = self._client.get_experiment_by_name(name) or self._create_experiment(name)
        if experiment.lifecycle_stage != "active":
            self._notify(
                f"The MLflow experiment {name} was deleted. Its name stays taken, so it is restored."
            )
            self._client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)

    def _create_experiment(self, name: str) -> Any:
        # Beside a SQLite file, MLflow would otherwise put artifacts under the current folder.
        is_local = (self.destination.uri or "sqlite:").startswith("sqlite:")
        location = self.destination.artifacts.as_uri() if is_local else None
        tags = dict([("mlflow.experimentKind", "custom_model_development"), saved_view(None, _now_ms())])
        try:
            self._client.create_experiment(name, location, tags)
        except client_errors():
            if not self._client.get_experiment_by_name(name):  # Else another process was first.
                raise
        return self._client.get_experiment_by_name(name)


@contextmanager
def open_logbook(destination: Destination, notify: Callable[[str], None]) -> Iterator[Logbook]:
    with connect(destination) as client:
        yield Logbook(client, destination, notify)


def _pages(fetch: Callable[[str | None], Any]) -> Iterator[Any]:
    page = fetch(None)
    yield from page
    while page.token:
        page = fetch(page.token)
        yield from page


def _preference(run: Run) -> tuple[bool, str]:
    return run.info.status != _FINISHED, run.info.run_id


def _id(record: RunRecord) -> str:
    return f"{record.kind}:{_safe(record.key)}"


def _safe(key: str) -> str:
    """Ids can come from a bundle, and go into filters and file names."""
    return key if re.fullmatch(r"[\w:-]{1,100}", key, re.ASCII) else sha256(key.encode()).hexdigest()[:32]


def _key(name: str) -> str:
    """MLflow takes few characters in a key, and refuses one that does not look like a tidy relative path."""
    parts = (re.sub(r"[^\w. -]|^\.+", "_", part) or "_" for part in name[:_MAX_KEY].split("/"))
    return "/".join(parts)


def _texts(values: Mapping[str, object]) -> dict[str, str]:
    texts = {_key(key): str(value).replace("\0", "") for key, value in values.items() if value is not None}
    return {
        key: text if len(text) <= _MAX_VALUE else f"{text[:_MAX_VALUE]} [cut]" for key, text in texts.items()
    }


def _now_ms() -> int:
    return _milliseconds(datetime.now(UTC))


def _milliseconds(moment: datetime) -> int:
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)
