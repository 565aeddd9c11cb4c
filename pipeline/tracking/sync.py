"""Loads a search or a profile from the store, and logs what MLflow lacks of it."""

from collections import defaultdict
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from pipeline.report.html.search import search_html
from pipeline.store.profiles import find_profile, load_curves
from pipeline.store.runs import runs_of_search
from pipeline.store.searches import load_search
from pipeline.store.store import Store
from pipeline.tracking.logbook import Logbook
from pipeline.tracking.profile_runs import profile_record
from pipeline.tracking.search_runs import candidate_record, search_record


class Progress(NamedTuple):
    experiment_id: str
    candidates: int
    logged: int
    """Of the candidates that were asked for."""
    new_runs: int


def log_profile(store: Store, logbook: Logbook, profile_id: str) -> int:
    """Returns how many runs were new."""
    with store.read():
        profile, curves = find_profile(store, profile_id), load_curves(store, profile_id)
    return logbook.log(profile_record(profile, curves)).new_runs


def log_search(
    store: Store,
    logbook: Logbook,
    search_id: str,
    best: int | None = None,
    show: Callable[[int, int], None] = lambda done, total: None,
) -> Progress:
    """Log the `best` candidates (None for all), those with a measured run, and the search's profile."""
    measured = defaultdict(list)
    with store.read():
        search = load_search(store, search_id, rejections=False)
        for run in runs_of_search(store, search_id):
            measured[run.rank].append(run)
    candidates = search.result.candidates
    children = [
        candidate_record(search, candidate, measured[candidate.rank])
        for candidate in candidates
        if best is None or candidate.rank <= best or measured[candidate.rank]
    ]
    parent = search_record(search, lambda: search_html(load_search(store, search_id)))
    done = count(1)
    logged = logbook.log(parent, children, lambda: show(next(done), len(children)))
    new_runs = logged.new_runs + log_profile(store, logbook, search.profile_id)
    return Progress(logged.experiment_id, len(candidates), len(children), new_runs)
