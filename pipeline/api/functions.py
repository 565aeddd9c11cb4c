"""One function for each main command. Each returns what the command prints with `--json`.

As in `commands/`, a function imports its workflow when it is called, and has no logic of its own.
"""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from pipeline.api import options as keywords
from pipeline.api.options import File, read_options

if TYPE_CHECKING:
    from pipeline.store.store import Store

Document = dict[str, Any]


def plan(**options: Unpack[keywords.PlanOptions]) -> Document:
    """`stagewise search`: rank the ways to split a training job. If nothing fits, `candidates` is empty."""
    from pipeline.workflows import plan as workflow
    from pipeline.workflows.job_file import request_from
    from pipeline.workflows.plan_documents import planned_json, sweep_json
    from pipeline.workflows.tracking import track_search

    given = read_options(options, keywords.PlanOptions)
    store, track, job = _store(given), _track(given), given.pop("job", None)
    request = request_from(given, job)
    if request.is_sweep:
        document = sweep_json(workflow.plan_sizes(store, request))
    else:
        document = planned_json(workflow.plan(store, request))
    for search in document.get("searches", [document]):
        track_search(store, search["search_id"], track)
    return _as_printed(document)


def simulate(**options: Unpack[keywords.SimulateOptions]) -> Document:
    """`stagewise simulate`: price one strategy, whether or not it fits."""
    from pipeline.workflows.job_file import request_from
    from pipeline.workflows.plan_documents import simulation_json
    from pipeline.workflows.simulate import run_simulate

    given = read_options(options, keywords.SimulateOptions)
    store, job = _store(given), given.pop("job", None)
    return _as_printed(simulation_json(run_simulate(store, request_from(given, job))))


def show(candidate: str = "last", **options: Unpack[keywords.ShowOptions]) -> Document:
    """`stagewise show`: explain a stored candidate, named as SEARCH or SEARCH:RANK."""
    from pipeline.workflows.plan_documents import shown_json
    from pipeline.workflows.show import show_candidate

    store = _store(read_options(options, keywords.ShowOptions))
    return _as_printed(shown_json(show_candidate(store, candidate)))


def export(candidate: str, **options: Unpack[keywords.ExportOptions]) -> Document:
    """`stagewise export`: a candidate's launch flags. With `script`, it writes that script rewritten."""
    from pipeline.workflows.export import export_candidate
    from pipeline.workflows.export_document import deliver_export

    given = read_options(options, keywords.ExportOptions)
    store, output, force = _store(given), given.pop("output", None), given.pop("force", False)
    made = export_candidate(store, candidate, **given)
    return _as_printed(deliver_export(store, made, output, as_json=True, force=force))


def estimate(**options: Unpack[keywords.EstimateOptions]) -> Document:
    """`stagewise estimate`: estimate a profile of `model` on `device` at `seq_len`, and store it."""
    from pipeline.report.estimate import estimate_json
    from pipeline.workflows.estimate import estimate_from_options

    given = read_options(options, keywords.EstimateOptions, required=("model", "device", "seq_len"))
    saved, profile = estimate_from_options(_store(given), given)
    return _as_printed(estimate_json(saved.profile_id, saved.outcome.status, profile))


def ingest_files(path: File, *paths: File, **options: Unpack[keywords.IngestFilesOptions]) -> Document:
    """`stagewise ingest`: store profiles, link benchmarks and measured runs; all of them, or none."""
    from pipeline.report.ingest import ingest_json
    from pipeline.workflows.ingest import IngestOptions, ingest_paths
    from pipeline.workflows.tracking import track_ingested

    given = read_options(options, keywords.IngestFilesOptions)
    store, track = _store(given), _track(given)
    outcome = ingest_paths(store, [Path(each) for each in (path, *paths)], IngestOptions(**given))
    profile_ids = [item.id for item in outcome.items if item.kind == "profile" and item.id]
    track_ingested(store, profile_ids, outcome.search_ids, track)
    return _as_printed(ingest_json(outcome.items, outcome.notices))


def compare(*names: str, **options: Unpack[keywords.CompareOptions]) -> Document:
    """`stagewise compare`: what differs between the first profile, search or run and each of the others."""
    from pipeline.history.comparison import parse_threshold, regressions
    from pipeline.report.comparison import comparisons_json
    from pipeline.workflows import compare as workflow
    from pipeline.workflows.job_file import request_from

    given = read_options(options, keywords.CompareOptions)
    store = _store(given)
    job, candidate, kind, limit = (given.pop(key, None) for key in ("job", "candidate", "kind", "fail_above"))
    threshold = None if limit is None else parse_threshold(limit)
    comparisons = workflow.compare(store, names, request_from(given, job), candidate=candidate, kind=kind)
    failures = None if threshold is None else [regressions(each, threshold) for each in comparisons]
    return _as_printed(comparisons_json(comparisons, failures))


def query(sql: str | None = None, **options: Unpack[keywords.QueryOptions]) -> list[Document]:
    """`stagewise sql`: the rows of one read-only SELECT, or of the query that is `named`."""
    from pipeline.report.rows import json_value
    from pipeline.workflows.query import run_query

    given = read_options(options, keywords.QueryOptions)
    parameters = {name: str(value) for name, value in given.get("parameters", {}).items()}
    return [json_value(row) for row in run_query(_store(given), sql, given.get("named"), parameters)]


def flops(**options: Unpack[keywords.FlopsOptions]) -> Document:
    """`stagewise flops`: the FLOPs of a training step of `model` at `seq_len`, and its MFU."""
    from pipeline.report.flops import flops_json
    from pipeline.workflows.flops import flops_from_options

    given = read_options(options, keywords.FlopsOptions, required=("model", "seq_len"))
    return _as_printed(flops_json(flops_from_options(given)))


def infer(**options: Unpack[keywords.InferOptions]) -> Document:
    """`stagewise infer`: the latency, memory and cost of serving a model, or a ranking of deployments."""
    from pipeline.workflows.infer import record_inference, run_infer
    from pipeline.workflows.inference.request import InferRequest
    from pipeline.workflows.tracking import track_inference

    given = read_options(options, keywords.InferOptions)
    store, track, tags = _store(given), _track(given), dict(given.pop("tags", {}))
    inference = run_infer(store, InferRequest(**given))
    inference_id = record_inference(store, inference, tags)
    track_inference(store, inference_id, track)
    return _as_printed({"inference_id": inference_id, **inference.result})


def validate(runs: File | None = None, **options: Unpack[keywords.ValidateOptions]) -> Document:
    """`stagewise validate`: predict the measured runs in a file, or the stored ones, and give the errors."""
    from pipeline.report.accuracy import validation_json
    from pipeline.workflows.accuracy import RunsRequest, is_inference, validate_runs
    from pipeline.workflows.inference.runs import validate_inference

    given = read_options(options, keywords.ValidateOptions)
    store, calibration, asked = _store(given), given.pop("calibration", None), given.pop("inference", False)
    request = RunsRequest(None if runs is None else Path(runs), **given)
    if is_inference(store, request, asked):
        return _as_printed(validate_inference(store, request.path, calibration))
    return _as_printed(validation_json(validate_runs(store, request, calibration)))


def _store(given: dict[str, Any]) -> "Store":
    """Takes `home` out of the options."""
    from pipeline.store.store import Store

    return Store(given.pop("home", None))


def _track(given: dict[str, Any]) -> str:
    """Takes `track` out of the options, and checks it before any work is done."""
    from pipeline.workflows.tracking import check_track

    track = str(given.pop("track", os.environ.get("STAGEWISE_TRACK", "")))
    check_track(track)
    return track


def _as_printed(document: Document) -> Document:
    """Tuples become lists and paths text, as they do on their way to stdout."""
    plain: Document = json.loads(json.dumps(document, default=str))
    return plain
