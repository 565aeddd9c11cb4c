"""Reads an item from the store, and makes MLflow show it as it is there."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from itertools import count
from typing import NamedTuple

from pipeline.report.html.search import search_html
from pipeline.spec.result import Search
from pipeline.store.inference import list_inferences
from pipeline.store.profiles import find_profile, list_profiles, load_curves
from pipeline.store.runs import runs_of_search
from pipeline.store.searches import list_searches, load_search
from pipeline.store.store import Store
from pipeline.tracking.background import Task
from pipeline.tracking.inference import inference_record
from pipeline.tracking.links import View
from pipeline.tracking.logbook import Logbook
from pipeline.tracking.profile_runs import profile_record
from pipeline.tracking.records import safe_key
from pipeline.tracking.run_writer import milliseconds
from pipeline.tracking.search_runs import candidate_record, leaders, search_label, search_record

Show = Callable[[int, int], None]
"""Is told how many candidates are logged, of how many."""

_PROFILE_LABELS = ("name", "model", "device", "cluster", "framework", "framework_version", "tags")


class Progress(NamedTuple):
    candidates: int = 0
    logged: int = 0
    """Of the candidates that were asked for."""


def stored_keys(store: Store, kind: str) -> list[str]:
    if kind == "search":
        return [search.search_id for search in list_searches(store)]
    if kind == "profile":
        return [profile.profile_id for profile in list_profiles(store)]
    return [stored.inference_id for stored in list_inferences(store)]


def sync(store: Store, logbook: Logbook, task: Task, show: Show = lambda done, total: None) -> Progress:
    with logbook.turn(task.kind, task.key):
        if task.key not in stored_keys(store, task.kind):
            logbook.delete(task.kind, task.key)
        elif task.only_if_logged and not logbook.has(task.kind, task.key):
            pass
        elif task.kind == "search":
            return _log_search(store, logbook, task, show)
        elif task.kind == "profile":
            with store.read():
                profile, curves = find_profile(store, task.key), load_curves(store, task.key)
            logbook.log(profile_record(profile, curves))
        else:
            logbook.log(inference_record(list_inferences(store, task.key)[0]))
    return Progress()


def delete_missing(store: Store, logbook: Logbook) -> None:
    """Delete the runs of items that the store no longer holds."""
    for kind in ("search", "profile", "inference"):
        # MLflow is asked first: what is logged meanwhile has been stored before that.
        logged = logbook.logged_keys(kind)
        for key in sorted(logged - set(map(safe_key, stored_keys(store, kind)))):
            sync(store, logbook, Task(kind, key))


def save_view(store: Store, logbook: Logbook, search_id: str) -> None:
    search = _labelled_search(store, search_id)
    logbook.save_view(_view(search), search.problem.profile.model)


def _log_search(store: Store, logbook: Logbook, task: Task, show: Show) -> Progress:
    """With its profile. Every candidate that is logged already is brought up to date too."""
    measured = defaultdict(list)
    with store.read():
        search = _labelled_search(store, task.key)
        for run in runs_of_search(store, task.key):
            measured[run.rank].append(run)
    candidates, leading = search.result.candidates, leaders(search)
    children = [
        candidate_record(search, each, measured[each.rank], each.rank in leading) for each in candidates
    ]
    to_add = {
        child.key
        for child, each in zip(children, candidates, strict=True)
        if task.best is None
        or each.rank <= task.best
        or measured[each.rank]
        or (task.best and each.recommended)
    }
    parent = search_record(search, lambda: search_html(_labelled_search(store, task.key, rejections=True)))
    done = count(1)
    logbook.log(parent, children, to_add, lambda: show(next(done), len(to_add)))
    # Each view is a line in a menu, so a search without a name gets one only when it is opened.
    logbook.save_view(_view(search), parent.model, only_if_there=not search.name)
    sync(store, logbook, Task("profile", search.profile_id, only_if_logged=task.only_if_logged))
    return Progress(len(candidates), len(to_add))


def _labelled_search(store: Store, search_id: str, rejections: bool = False) -> Search:
    """A search keeps its profile as it was. As in the view `searches`, corrected labels replace the old."""
    with store.read():
        search = load_search(store, search_id, rejections)
        now = find_profile(store, search.profile_id).info
        cluster = next(each.cluster for each in list_searches(store) if each.search_id == search_id)
    info = replace(search.problem.profile, **{name: getattr(now, name) for name in _PROFILE_LABELS})
    return replace(search, problem=replace(search.problem, profile=info), cluster=cluster)


def _view(search: Search) -> View:
    info, job = search.problem.profile, search.problem.job
    title = f"{search_label(search)} ({job.devices} x {info.device or 'device'})"
    return View(safe_key(search.search_id), title, milliseconds(datetime.fromisoformat(search.created_at)))
