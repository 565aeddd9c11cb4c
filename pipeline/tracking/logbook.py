"""Keeps exactly one MLflow run for each record, found by our ids.

MLflow has no unique keys and no transaction over a run. So the id is a tag given at creation, a run counts as
logged once it is FINISHED, and an unfinished one is completed in place. Processes of one home take turns by a
lock. Those of two homes cannot, so each looks again when it is done and deletes the doubles.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from filelock import FileLock, Timeout

from pipeline.tracking.client import client_errors, connect
from pipeline.tracking.destination import ID_TAG, KIND_TAG, Destination
from pipeline.tracking.links import ALL_CANDIDATES, View, run_link, runs_link, view_link, view_tag
from pipeline.tracking.ownership import HOME_TAG, may_delete
from pipeline.tracking.records import MAX_KEY, RunRecord, record_id, safe_key
from pipeline.tracking.run_writer import FINISHED, PARENT_TAG, Run, RunWriter

EXPERIMENT_PREFIX = "stagewise/"


class Logbook:
    def __init__(self, client: Any, destination: Destination, notify: Callable[[str], None]) -> None:
        self._client, self.destination, self._notify = client, destination, notify
        self._writer = RunWriter(client, destination, notify)
        self.changes = Counter[str]()
        """How many runs were added, updated and deleted through this logbook."""

    @contextmanager
    def turn(self, kind: str, key: str) -> Iterator[None]:
        """Read an item from the store and log it within one turn, or an older state could be logged last."""
        lock = FileLock(self.destination.state / f"{record_id(kind, key).replace(':', '-')}.lock")
        try:
            lock.acquire(timeout=2)
        except Timeout:
            self._notify(f"Another process is logging {kind} {key}; waiting for it.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def log(
        self,
        record: RunRecord,
        children: Sequence[RunRecord] = (),
        to_add: Collection[str] = (),
        advance: Callable[[], None] = lambda: None,
    ) -> None:
        """Log a run. Of its children, add those with the keys `to_add`, and update all that are there."""
        added_before = self.changes["added"]
        # First, since restoring a deleted experiment brings its runs back.
        experiment_id = self._experiment_id(record.model)
        parent_id, outcome = self._writer.write(record, self._find(record.id), experiment_id)
        self.changes[outcome] += 1
        logged = self._candidates(record.key) if children else {}
        for child in children:
            if child.key in to_add or child.id in logged:
                _, outcome = self._writer.write(child, logged.get(child.id, []), experiment_id, parent_id)
                self.changes[outcome] += 1
            if child.key in to_add:
                advance()
        if self.changes["added"] > added_before and self.destination.uri:
            self._delete_doubles(record)

    def has(self, kind: str, key: str) -> bool:
        return bool(self._find(record_id(kind, key)))

    def logged_keys(self, kind: str) -> set[str]:
        """As `safe_key` spells them."""
        runs = self._search(f"tags.{KIND_TAG} = '{kind}'")
        return {run.data.tags[ID_TAG].partition(":")[2] for run in runs if ID_TAG in run.data.tags}

    def logged_candidates(self, search_id: str) -> int:
        return sum(runs[0].info.status == FINISHED for runs in self._candidates(search_id).values())

    def delete(self, kind: str, key: str) -> None:
        """Delete the runs of an item that the store lacks, unless they are another home's."""
        runs = self._find(record_id(kind, key))
        if not runs or not may_delete(self.destination, key, runs[0].data.tags.get(HOME_TAG)):
            return
        # The parent goes last, since it is how an interrupted deletion is found again.
        children = []
        if kind == "search":
            children = [run for group in self._candidates(key).values() for run in group]
            self._delete_view(runs[0].info.experiment_id, key)
        for run in (*children, *runs):
            self._client.delete_run(run.info.run_id)
            self.changes["deleted"] += 1

    def link(self, address: str, kind: str, key: str) -> str | None:
        """To an item's run, or to a search's candidates: in its saved view, if it has one."""
        runs = self._find(record_id(kind, key))
        if not runs:
            return None
        experiment_id = runs[0].info.experiment_id
        if kind != "search" or not runs[0].data.metrics.get("candidates"):
            return run_link(address, experiment_id, runs[0].info.run_id)
        has_view = view_tag(key) in self._client.get_experiment(experiment_id).tags
        return (view_link if has_view else runs_link)(address, experiment_id, key)

    def save_view(self, view: View, model: str, only_if_there: bool = False) -> None:
        """In the model's experiment, and in no other: a search moves when its model's name is corrected."""
        home, tag = self._experiment_id(model), view_tag(view.key)
        holders = {each.experiment_id: each.tags[tag] for each in self._experiments() if tag in each.tags}
        if only_if_there and not holders:
            return
        for other in holders.keys() - {home}:
            self._client.delete_experiment_tag(other, tag)
        if holders.get(home) != view.as_text():
            self._client.set_experiment_tag(home, tag, view.as_text())

    def _delete_view(self, experiment_id: str, search_id: str) -> None:
        if view_tag(search_id) in self._client.get_experiment(experiment_id).tags:
            self._client.delete_experiment_tag(experiment_id, view_tag(search_id))

    def _delete_doubles(self, record: RunRecord) -> None:
        """Every process keeps the same run of several, so that two which clean up at once leave one."""
        parents = self._find(record.id)
        groups = [parents, *self._candidates(record.key).values()] if parents else []
        for kept, *doubles in groups:
            if kept is not parents[0] and kept.data.tags.get(PARENT_TAG) != parents[0].info.run_id:
                self._client.set_tag(kept.info.run_id, PARENT_TAG, parents[0].info.run_id)
            for double in doubles:
                # An unfinished one is still being written. Its writer will come here too.
                if double.info.status == FINISHED:
                    self._client.delete_run(double.info.run_id)

    def _find(self, id_: str) -> list[Run]:
        return sorted(self._search(f"tags.`{ID_TAG}` = '{id_}'"), key=_preference)

    def _candidates(self, search_id: str) -> dict[str, list[Run]]:
        groups = defaultdict(list)
        condition = f"tags.search_id = '{safe_key(search_id)}' and tags.{KIND_TAG} = 'candidate'"
        for run in sorted(self._search(condition), key=_preference):
            groups[run.data.tags.get(ID_TAG)].append(run)
        return groups

    def _search(self, condition: str) -> Iterator[Run]:
        """In all our experiments, since a corrected label may have renamed the model."""
        if ids := [experiment.experiment_id for experiment in self._experiments()]:
            yield from _pages(lambda token: self._client.search_runs(ids, condition, page_token=token))

    def _experiments(self) -> Iterator[Any]:
        condition = f"name LIKE '{EXPERIMENT_PREFIX}%'"
        return _pages(
            lambda token: self._client.search_experiments(filter_string=condition, page_token=token)
        )

    def _experiment_id(self, model: str) -> str:
        name = (EXPERIMENT_PREFIX + model)[:MAX_KEY]
        experiment = self._client.get_experiment_by_name(name) or self._create_experiment(name)
        if experiment.lifecycle_stage != "active":
            self._notify(
                f"The MLflow experiment {name} was deleted. Its name stays taken, so it is restored."
            )
            self._client.restore_experiment(experiment.experiment_id)
        # An earlier release's view of all searches has other columns.
        tag, text = view_tag(ALL_CANDIDATES.key), ALL_CANDIDATES.as_text()
        if experiment.tags.get(tag) != text:
            self._client.set_experiment_tag(experiment.experiment_id, tag, text)
        return str(experiment.experiment_id)

    def _create_experiment(self, name: str) -> Any:
        # Beside a SQLite file, MLflow would otherwise put artifacts under the current folder.
        is_local = (self.destination.uri or "sqlite:").startswith("sqlite:")
        location = self.destination.artifacts.as_uri() if is_local else None
        tags = {
            "mlflow.experimentKind": "custom_model_development",
            view_tag(ALL_CANDIDATES.key): ALL_CANDIDATES.as_text(),
        }
        try:
            self._client.create_experiment(name, location, tags)
        except client_errors():
            if not self._client.get_experiment_by_name(name):  # Else another process was first.
                raise
        return self._client.get_experiment_by_name(name)


@contextmanager
def open_logbook(
    destination: Destination, notify: Callable[[str], None], read_only: bool = False
) -> Iterator[Logbook]:
    with connect(destination, read_only) as client:
        yield Logbook(client, destination, notify)


def _pages(fetch: Callable[[str | None], Any]) -> Iterator[Any]:
    page = fetch(None)
    yield from page
    while page.token:
        page = fetch(page.token)
        yield from page


def _preference(run: Run) -> tuple[bool, str]:
    return run.info.status != FINISHED, run.info.run_id
