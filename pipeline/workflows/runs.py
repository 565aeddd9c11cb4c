"""Storing measured runs, each linked to the candidate that it carried out."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from pipeline.accuracy.assumptions import assume_model
from pipeline.accuracy.matching import job_differences, matching_candidate, strategy_differences
from pipeline.analytic.parameters import count_parameters
from pipeline.frameworks.registry import framework_of
from pipeline.spec.errors import InputError
from pipeline.spec.recipe import Assumed
from pipeline.spec.result import Candidate, Search
from pipeline.spec.run import MeasuredRun
from pipeline.store.labels import Labels, Outcome
from pipeline.store.profiles import find_profile
from pipeline.store.runs import RunLink, list_runs, save_runs, stored_ids
from pipeline.store.searches import list_searches, load_candidate, load_search
from pipeline.store.store import Store
from pipeline.workflows.catalog import preset_model, preset_of_driver_name

_MOST_ANNOUNCED = 10


class IngestedRuns(NamedTuple):
    saved: list[tuple[str, Outcome]]
    """Each run's id, and what happened to it."""
    notices: list[str]
    search_ids: list[str]
    """The searches that gained or lost a run, whose MLflow runs are now behind."""


def ingest_runs(
    store: Store,
    runs: Sequence[MeasuredRun],
    labels: Labels | None = None,
    candidate: str | None = None,
    profile: str | None = None,
) -> IngestedRuns:
    """Store the runs of one file. Without `candidate` (SEARCH:RANK), new links are matched and announced."""
    labels = labels or Labels()
    runs = [_counted(with_preset_device(run), labels) for run in runs]
    labelled = [with_labels(run, labels) for run in runs]
    with store.write():
        linked = {stored.run_id: stored.search_id for stored in list_runs(store) if stored.search_id}
        if candidate is None:
            unlinked = [
                None if id_ in linked else run
                for id_, run in zip(stored_ids(store, runs), labelled, strict=True)
            ]
            links, notices = _matched_links(store, unlinked)
        else:
            links, notices = _named_links(store, labelled, candidate)
        if profile is not None:
            found = find_profile(store, profile)
            links = [link._replace(profile_id=found.profile_id) for link in links]
            notices += found.notices
        saved = save_runs(store, runs, labels, links)
    searches = [link.search_id for link in links] + [linked.get(run_id) for run_id, _ in saved]
    return IngestedRuns(saved, notices, sorted(set(filter(None, searches))))


def with_preset_device(run: MeasuredRun) -> MeasuredRun:
    """A log names its device as the driver does."""
    preset = preset_of_driver_name(run.setup.device) if run.log and run.setup.device else None
    return replace(run, setup=run.setup._replace(device=preset)) if preset else run


def _counted(run: MeasuredRun, labels: Labels) -> MeasuredRun:
    """With its parameters, where no width of the model has to be guessed."""
    shape, guessed = labels.shape or run.setup.shape, Assumed()
    with suppress(InputError):
        if shape is None and any(run.setup.widths):
            shape = assume_model(run.setup.widths, framework_of(run.setup.framework), guessed)
        elif shape is None and run.model:
            shape = preset_model(run.model)
        if shape and not guessed and not run.parameters:
            return replace(run, parameters=count_parameters(shape).total)
    return run


def with_labels(run: MeasuredRun, labels: Labels) -> MeasuredRun:
    """The run with what the user typed in place of what its file says."""
    typed = labels.typed()
    setup = run.setup._replace(**{name: typed[name] for name in typed if name in run.setup._fields})
    return replace(run, setup=setup, **{name: typed[name] for name in ("model", "cluster") if name in typed})


def _named_links(
    store: Store, runs: Sequence[MeasuredRun], reference: str
) -> tuple[list[RunLink], list[str]]:
    search, candidate = load_candidate(store, reference, rejections=False)
    if len({run.setup for run in runs}) > 1:
        raise InputError(
            f"--candidate names one plan, but the {len(runs):,} runs of this file differ. "
            "Leave it out, and each run is matched to its own candidate."
        )
    differences = job_differences(runs[0], search) + strategy_differences(runs[0], candidate.strategy)
    notices = [_announcement(runs[0], search, candidate)]
    if differences:
        notices.append(f"Warning: the run is not that plan. It has {'; '.join(differences)}.")
    return [RunLink(search.search_id, candidate.rank, search.profile_id)] * len(runs), notices


def _matched_links(store: Store, runs: Sequence[MeasuredRun | None]) -> tuple[list[RunLink], list[str]]:
    """Of several searches that hold a run's plan, the newest gets it."""
    links, notices = [RunLink()] * len(runs), []
    waiting = {index: run for index, run in enumerate(runs) if run}
    for summary in list_searches(store):
        job = (summary.nodes * summary.devices_per_node, summary.global_batch)
        likely = {i: run for i, run in waiting.items() if (run.setup.devices, run.setup.global_batch) == job}
        if not likely:
            continue
        search = load_search(store, summary.search_id, rejections=False)
        for index, run in likely.items():
            if candidate := matching_candidate(run, search):
                links[index] = RunLink(search.search_id, candidate.rank, search.profile_id)
                notices.append(_announcement(waiting.pop(index), search, candidate))
    if (more := len(notices) - _MOST_ANNOUNCED) > 0:
        notices[_MOST_ANNOUNCED:] = [f"Linked {more:,} more runs: stagewise sql --named predicted_vs_actual"]
    return links, notices


def _announcement(run: MeasuredRun, search: Search, candidate: Candidate) -> str:
    text = f"Linked {run.name or run.origin} to {search.search_id}:{candidate.rank}"
    text += f" ({candidate.strategy.describe()}): predicted {candidate.step_time_s:.4g} s"
    measured_s = run.measured.step_time_s
    return f"{text}, measured {measured_s:.4g} s." if measured_s else f"{text}."
