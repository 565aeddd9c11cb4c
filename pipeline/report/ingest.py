"""What an ingest stored."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pipeline.report.terminal import say
from pipeline.spec.profile import LinkSample, Profile
from pipeline.store.labels import Outcome

_TITLES = {
    "profile": "Profile",
    "links": "Links of cluster",
    "runs": "Runs of",
    "inference_runs": "Runs of",
    "traces": "Trace",
}


class Ingested(NamedTuple):
    kind: Literal["profile", "links", "runs", "inference_runs", "traces"]
    id: str | None
    """None for a file of several runs."""
    name: str
    """A profile's name, the cluster of links, or the file of runs."""
    outcome: Outcome
    format: str
    path: Path
    contents: str


def print_ingested(items: Sequence[Ingested]) -> None:
    for item in items:
        say(f"{_TITLES[item.kind]} {item.name}" + f" ({item.id})" * bool(item.id) + f": {item.outcome}")
        say(f"  {item.contents}")
        say(f"  from {item.path} ({item.format})")


def ingest_json(items: Sequence[Ingested], notices: Sequence[str]) -> dict[str, Any]:
    rows = [
        {name: value for name, value in item._asdict().items() if name != "outcome"}
        | {"status": item.outcome.status, "changes": item.outcome.changes}
        for item in items
    ]
    return {"items": rows, "notes": notices}


def describe_profile(profile: Profile) -> str:
    if profile.kernels:
        return (
            counted(len(profile.kernels), "kernel timing") + f" on {profile.info.device or 'no named device'}"
        )
    info, failed = profile.info, sum(sample.cost is None for sample in profile.samples)
    model = f"{info.model}, {counted(info.layers, 'layer')}, {info.dtype}" + f" on {info.device}" * bool(
        info.device
    )
    samples = counted(len(profile.samples) - failed, "block sample") + f" ({failed} more failed)" * bool(
        failed
    )
    return f"{model}; {samples}, {counted(len(profile.links), 'link sample')}"


def describe_links(samples: Sequence[LinkSample]) -> str:
    groups: dict[tuple[int, int], dict[str, None]] = {}
    for sample in samples:
        groups.setdefault((sample.ranks, sample.nodes), {})[sample.op] = None
    parts = (
        f"{', '.join(ops)}: {ranks} ranks on {counted(nodes, 'node')}"
        for (ranks, nodes), ops in groups.items()
    )
    return f"{'; '.join(parts)}; {counted(len(samples), 'sample')}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
