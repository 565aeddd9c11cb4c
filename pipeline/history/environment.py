"""What two profiles, searches or runs say of themselves, and where they disagree."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import NamedTuple

from pipeline.spec.model_dict import model_to_dict
from pipeline.spec.profile import ProfileInfo
from pipeline.spec.recipe import training_of
from pipeline.spec.result import Search
from pipeline.spec.run import MeasuredRun, RunSetup
from pipeline.spec.trace import TracedJob
from pipeline.spec.units import GIB

Facts = dict[str, str]
_OF_A_DUMP = set(RunSetup._fields) - {"device", "devices_per_node", "framework", "framework_version"}


class Difference(NamedTuple):
    """None where that side does not state the fact."""

    name: str
    before: str | None
    after: str | None


def facts(stated: Mapping[str, object]) -> Facts:
    """The stated values as text, without those that are unknown."""
    return {
        name: ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
        for name, value in stated.items()
        if value not in (None, "", ())
    }


def differences(before: Facts, after: Facts) -> tuple[Difference, ...]:
    names = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    return tuple(Difference(name, before.get(name), after.get(name)) for name in names)


def _size(size_bytes: int | None) -> str | None:
    return None if size_bytes is None else f"{size_bytes / GIB:.2f} GiB"


def profile_facts(info: ProfileInfo) -> Facts:
    blocks = (f"{block.count} x {block.name}{' (frozen)' if block.frozen else ''}" for block in info.blocks)
    return facts(
        {
            "model": info.model,
            "blocks": ", ".join(blocks),
            "source": info.source,
            "dtype": info.dtype,
            "attention": info.attention,
            "device": info.device,
            "device_memory": _size(info.device_memory_bytes),
            "devices_per_node": info.devices_per_node,
            "cluster": info.cluster,
            "framework": info.framework,
            "framework_version": info.framework_version,
            **{f"library {name}": version for name, version in sorted(info.library_versions.items())},
            "measured_at": info.measured_at,
            "command": info.command,
            **{f"tag {name}": value for name, value in sorted(info.tags.items())},
        }
    )


def search_facts(search: Search) -> Facts:
    """The inputs of a search. Those of the job override what the profile says of the same thing."""
    info, job = search.problem.profile, search.problem.job
    own = {
        "profile": f"{info.name} ({search.profile_id})",
        "cluster": search.cluster,
        "calibration": search.calibration,
        "nodes": job.nodes,
        "devices_per_node": job.devices_per_node,
        "global_batch": job.global_batch,
        "seq_len": job.seq_len,
        "memory_limit": _size(job.memory_limit_bytes),
        "target": job.target,
        **(training_of(job.training) | {"limits": None}),
        "imbalance": job.imbalance,
        "extrapolate": job.extrapolate,
        **{f"search {axis}": allowed for axis, allowed in asdict(search.space).items()},
        "cost_model_version": search.cost_model_version,
        **{f"search tag {name}": value for name, value in sorted((search.tags or {}).items())},
    }
    return profile_facts(info) | facts(own)


def run_facts(run: MeasuredRun) -> Facts:
    setup = run.setup._asdict()
    shape, widths = setup.pop("shape"), setup.pop("widths")
    peak = _size(run.measured.peak_memory_bytes)
    return facts(
        {
            "model": run.model,
            "cluster": run.cluster,
            **setup,
            **(model_to_dict(shape) | {"name": None} if shape else widths._asdict()),
            **{f"tag {name}": value for name, value in sorted(run.tags.items())},
            "status": run.measured.status,
            "peak_memory": peak and f"{peak} {run.measured.memory_kind or ''}".strip(),
        }
    )


def trace_facts(job: TracedJob) -> Facts:
    trace = job.traces[0]
    names = ("model", "cluster", "device", "framework", "framework_version", "world_size")
    return facts(
        {
            **{name: getattr(trace, name) for name in names},
            "traced ranks": tuple(each.rank for each in job.traces),
            **{f"library {name}": version for name, version in sorted(trace.libraries.items())},
            **{f"tag {name}": value for name, value in sorted(trace.tags.items())},
        }
    )


def run_differences(before: MeasuredRun, after: MeasuredRun) -> tuple[Difference, ...]:
    """What was launched, then the arguments that both logs printed.

    A new version adds and drops many arguments, so those that only one log has share a single row.
    """
    found = differences(run_facts(before), run_facts(after))
    if not (before.arguments and after.arguments):
        return found
    # Both dumps state everything, so a fact that one run lacks was only read by a later release.
    found = tuple(each for each in found if None not in each or each.name not in _OF_A_DUMP)
    printed = differences(dict(before.arguments), dict(after.arguments))
    both = [each for each in printed if None not in each and each not in found]
    found += tuple(each._replace(name=f"argument {each.name}") for each in both)
    dropped = ", ".join(each.name for each in printed if each.after is None)
    added = ", ".join(each.name for each in printed if each.before is None)
    own = Difference("arguments of its own", dropped or None, added or None)
    return (*found, own) if dropped or added else found
