"""Storing profiler traces, job by job."""

from collections.abc import Callable
from dataclasses import replace

from pipeline.report.ingest import counted
from pipeline.spec.trace import TracedJob
from pipeline.store.labels import Labels, Outcome
from pipeline.store.searches import load_candidate
from pipeline.store.store import Store
from pipeline.store.traces import save_traces
from pipeline.workflows.catalog import preset_of_driver_name


def ingest_traces(
    store: Store, job: TracedJob, labels: Labels, candidate: str | None, notify: Callable[[str], None]
) -> list[tuple[str, Outcome]]:
    """A trace does not state its plan, so it is linked only to the `candidate` that the user names."""
    # Estimates look for measured rates under the preset's name.
    traces = tuple(replace(t, device=preset_of_driver_name(t.device or "") or t.device) for t in job.traces)
    job, name, world_size = replace(job, traces=traces), labels.name or job.name, traces[0].world_size
    if candidate is not None:
        search, plan = load_candidate(store, candidate, rejections=False)
        job = replace(job, search_id=search.search_id, candidate_rank=plan.rank)
        notify(f"Linked {name} to {search.search_id}:{plan.rank}. Term by term: stagewise compare {name}")
        if world_size and world_size != search.problem.job.devices:
            notify(
                f"Warning: the trace is not of that plan. It has {world_size} ranks, not "
                f"{search.problem.job.devices}."
            )
    shapes = len({sample[:6] for trace in traces for sample in trace.kernel_samples})
    links = len({sample[:4] for trace in traces for sample in trace.link_samples})
    if traces[0].on_device and (shapes or links):
        found = f"{name} times {counted(shapes, 'kernel shape')} and {counted(links, 'collective size')}"
        notify(
            f"{found}, which estimates with --cluster {labels.cluster} will use."
            if labels.cluster
            else f"{found}. Give --cluster, and estimates for that cluster will use them."
        )
    return save_traces(store, job, labels)
