"""Reads every path first, then stores all that they hold in one transaction: all of it, or nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pipeline.ingest.link_benchmarks import parse_collective
from pipeline.ingest.reader import ClusterLinks, Hints
from pipeline.ingest.registry import Source, find_sources
from pipeline.report.ingest import Ingested, counted, describe_links, describe_profile
from pipeline.report.runs import describe_run
from pipeline.spec.checks import check_size
from pipeline.spec.curves import Curves
from pipeline.spec.errors import InputError
from pipeline.spec.inference_run import InferenceRun
from pipeline.spec.limits import MAX_BLOCKS, check_limit
from pipeline.spec.model import Model
from pipeline.spec.option import option_name
from pipeline.spec.profile import LAYER_ROLES, Profile, ProfileInfo
from pipeline.spec.run import MeasuredRun
from pipeline.spec.trace import Trace, TracedJob
from pipeline.store.inference import save_inference_runs
from pipeline.store.labels import Labels, Outcome
from pipeline.store.links import save_links
from pipeline.store.profiles import find_profile, save_profile
from pipeline.store.store import Store
from pipeline.workflows.catalog import find_device, find_model, preset_of_driver_name
from pipeline.workflows.runs import ingest_runs
from pipeline.workflows.supplied_job import JobOptions, supplied_setup

Known = TypeVar("Known")


@dataclass(frozen=True)
class IngestOptions(JobOptions):
    """The options of `stagewise ingest`, by name."""

    name: str | None = None
    model: str | None = None
    device: str | None = None
    cluster: str | None = None
    framework: str | None = None
    framework_version: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    layers: int | None = None
    seq_len: int | None = None
    devices_per_node: int | None = None
    collective: str | None = None
    ranks: int | None = None
    nodes: int | None = None
    candidate: str | None = None
    profile: str | None = None


class IngestOutcome(NamedTuple):
    items: list[Ingested]
    notices: list[str]
    search_ids: list[str]
    """The searches whose candidates gained a measured run."""


class _Ready(NamedTuple):
    """A profile with all that is slow or can fail done, so that the store is held only to write."""

    profile: Profile
    curves: Curves
    labels: Labels


def ingest_paths(store: Store, paths: Iterable[Path], options: IngestOptions | None = None) -> IngestOutcome:
    options = options or IngestOptions()
    outcome = IngestOutcome([], [], [])
    notify = outcome.notices.append
    labels = _labels(store, options, notify)
    hints = _hints(store, options, labels.shape, notify)
    read = [(source, source.reader.read(source.path, hints)) for source in find_sources(paths, notify)]
    values = [value for _, found in read for value in found]
    _check_use(values, options, outcome.notices)
    read = _with_jobs(read, labels.name)
    several = sum(isinstance(value, Profile) for value in values) > 1
    prepared = [
        (
            source,
            [_ready(v, labels, options, several, notify) if isinstance(v, Profile) else v for v in found],
        )
        for source, found in read
        if found
    ]
    # Profiles first: runs may name one that this very call stores.
    prepared.sort(key=lambda pair: not isinstance(pair[1][0], _Ready))
    with store.write():
        for source, found in prepared:
            outcome.items.append(_save(store, source, found, labels, options, outcome))
    return outcome._replace(notices=list(dict.fromkeys(outcome.notices)))


def _with_jobs(
    read: list[tuple[Source, Sequence[object]]], name: str | None
) -> list[tuple[Source, Sequence[object]]]:
    """With the traces of one job's ranks joined, and named."""
    traces = [(source, found[0]) for source, found in read if found and isinstance(found[0], Trace)]
    if not traces:
        return read
    from pipeline.ingest.traces.reader import jobs_of

    jobs = jobs_of([(source.path, trace) for source, trace in traces], name)
    others = [(source, found) for source, found in read if not found or not isinstance(found[0], Trace)]
    return others + [(traces[0][0]._replace(path=path), [job]) for path, job in jobs]


def _labels(store: Store, options: IngestOptions, notify: Callable[[str], None]) -> Labels:
    shape = _look_up(options.model, find_model)
    device = _look_up(options.device, lambda text: find_device(text, store.home))
    if options.model and not shape:
        notify(f"--model {options.model} is no known model (see stagewise models), so it gives no shape.")
    if options.device and not device:
        notify(
            f"--device {options.device} is no known device (see stagewise devices), so it is only a label."
        )
    return Labels(
        name=options.name,
        model=shape.name if shape else options.model,
        device=device.name if device else options.device,
        cluster=options.cluster,
        framework=options.framework,
        framework_version=options.framework_version,
        devices_per_node=options.devices_per_node,
        shape=shape,
        tags=options.tags,
    )


def _look_up(text: str | None, find: Callable[[str], Known]) -> Known | None:
    """An unknown name is a label of the user's own. A file or a Hub id that cannot be read is an error."""
    try:
        return find(text) if text else None
    except InputError:
        if text and ("/" in text or text.lower().endswith((".json", ".toml"))):
            raise
        return None


def _hints(store: Store, options: IngestOptions, shape: Model | None, notify: Callable[[str], None]) -> Hints:
    sizes = {
        name: getattr(options, name) for name in ("layers", "seq_len", "devices_per_node", "ranks", "nodes")
    }
    for name, size in sizes.items():
        if size is not None:
            check_size(f"--{name.replace('_', '-')}", size)
    check_limit("--layers", options.layers or 0, MAX_BLOCKS, "layers")
    collective = parse_collective(options.collective) if options.collective else None
    device = _look_up(options.device, lambda text: find_device(text, store.home))
    per_node = options.devices_per_node or (
        device.devices_per_node if device and not options.script else None
    )
    setup = supplied_setup(options, options.seq_len, options.ranks, options.nodes, per_node, notify)
    return Hints(
        shape=shape, device=options.device, collective=collective, setup=setup, notify=notify, **sizes
    )


def _check_use(values: Sequence[object], options: IngestOptions, notices: list[str]) -> None:
    if not values:
        raise InputError(" ".join(["Nothing to store.", *notices]))
    has_runs = any(isinstance(value, MeasuredRun) for value in values)
    has_traces = any(isinstance(value, Trace) for value in values)
    logs = [value for value in values if isinstance(value, MeasuredRun) and (value.log or value.arguments)]
    if not logs and (unused := [name for name in options.of_the_job() if name != "variables"]):
        notices.append(
            f"Not used: {', '.join(map(option_name, unused))}. They supply what a training log lacks."
        )
    for option, is_used in (("candidate", has_runs or has_traces), ("profile", has_runs)):
        if getattr(options, option) is not None and not is_used:
            raise InputError(f"--{option} describes measured training runs, but these paths hold none.")
    lengths = {sample.seq_len for value in values if isinstance(value, Profile) for sample in value.samples}
    if options.seq_len and options.seq_len not in lengths and not logs:
        notices.append(
            f"--seq-len {options.seq_len} is not used: it applies only where the files state none."
        )


def _ready(
    profile: Profile, labels: Labels, options: IngestOptions, several: bool, notify: Callable[[str], None]
) -> _Ready:
    from pipeline.curves.derive import derive_curves  # Polars: links, runs and refusals do without it.

    info = profile.info
    if options.layers and options.layers != info.layers:
        if several:
            notify(
                f"{info.name} keeps the {info.layers} layers of its files. Ingest it alone to change them."
            )
        else:
            notify(
                f"{info.name} has {options.layers} layers from --layers, not the {info.layers} of its files."
            )
            profile = replace(profile, info=_with_layers(info, options.layers))
    if labels.shape and labels.shape.layers != profile.info.layers:
        if options.layers != profile.info.layers:
            raise InputError(
                f"{info.name} has {info.layers} layers, but {labels.shape.name} has {labels.shape.layers}. "
                "Check --model, or settle it with --layers."
            )
        labels = replace(labels, shape=replace(labels.shape, layers=profile.info.layers))
    if several and labels.name:
        labels = replace(labels, name=f"{labels.name}-{info.name}")
    if preset := preset_of_driver_name(info.device or ""):
        # Runs, calibrations and filters all go by the preset's name.
        tags = {"driver_name": str(info.device), **info.tags}
        profile = replace(profile, info=replace(profile.info, device=preset, tags=tags))
    return _Ready(profile, derive_curves(profile), labels)


def _with_layers(info: ProfileInfo, layers: int) -> ProfileInfo:
    if sum(block.role in LAYER_ROLES for block in info.blocks) > 1:
        raise InputError(
            f"{info.name} has several kinds of layer. Edit their counts in profile.json instead."
        )
    blocks = tuple(
        replace(block, count=layers) if block.role in LAYER_ROLES else block for block in info.blocks
    )
    return replace(info, blocks=blocks, shape=info.shape and replace(info.shape, layers=layers))


def _save(
    store: Store,
    source: Source,
    found: Sequence[Any],
    labels: Labels,
    options: IngestOptions,
    outcome: IngestOutcome,
) -> Ingested:
    """Store what one source held: a profile, a benchmark, or runs."""
    first, origin = found[0], (source.format, source.path)
    if isinstance(first, _Ready):
        profile_id, result = save_profile(store, *first)
        info = find_profile(store, profile_id).info
        outcome.notices.extend(f"{info.name}: {note}" for note in info.notes)
        return Ingested(
            "profile",
            profile_id,
            info.name,
            result,
            *origin,
            describe_profile(replace(first.profile, info=info)),
        )
    if isinstance(first, ClusterLinks):
        cluster = options.cluster or source.path.resolve().stem
        if not options.cluster:
            outcome.notices.append(
                f"Without --cluster, the links of {source.path} go under its name, {cluster}."
            )
        links_id, result = save_links(store, cluster, first.samples, source.path.name, options.tags)
        return Ingested("links", links_id, cluster, result, *origin, describe_links(first.samples))
    if isinstance(first, TracedJob):
        from pipeline.report.trace_text import describe_traces
        from pipeline.workflows.traces import ingest_traces

        own_labels = replace(labels, name=first.name if labels.name else None)
        saved = ingest_traces(store, first, own_labels, options.candidate, outcome.notices.append)
        result = _overall([result for _, result in saved])
        return Ingested(
            "traces",
            saved[0][0] if len(saved) == 1 else None,
            first.name,
            result,
            *origin,
            describe_traces(first),
        )
    if isinstance(first, InferenceRun):
        result = Outcome("stored" if save_inference_runs(store, found, source.path.name) else "unchanged")
        contents = counted(len(found), "inference run")
        return Ingested("inference_runs", None, source.path.name, result, *origin, contents)
    own_labels = labels if len(found) == 1 else replace(labels, name=None)
    saved, notices, search_ids = ingest_runs(store, found, own_labels, options.candidate, options.profile)
    outcome.notices.extend(notices)
    outcome.search_ids.extend(search_id for search_id in search_ids if search_id not in outcome.search_ids)
    run_id = saved[0][0] if len(saved) == 1 else None
    contents = describe_run(first) if len(saved) == 1 else counted(len(saved), "training run")
    return Ingested(
        "runs", run_id, source.path.name, _overall([result for _, result in saved]), *origin, contents
    )


def _overall(outcomes: Sequence[Outcome]) -> Outcome:
    return min(outcomes, key=lambda outcome: ("stored", "relabelled", "unchanged").index(outcome.status))
