"""The output of `validate` and `calibrate` for inference runs."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.accuracy.inference_errors import MEASURES, PricedRun, summarise, summarise_by
from pipeline.report.terminal import notice, percent, print_notes, print_table, say
from pipeline.spec.inference_run import InferenceCalibration, Latencies, fits_to_json

_WORST_SHOWN = 5
_ENGINES_SIDE_BY_SIDE = 4
_SETUP_KEYS = (
    "engine",
    "model",
    "device",
    "tp",
    "pp",
    "batch",
    "input_len",
    "output_len",
    "ep",
    "attention_dp",
    "concurrency",
    "weight_dtype",
    "kv_dtype",
)
_FIGURES = {"time": "total_ms", "tpot": "tpot_ms", "ttft": "ttft_ms", "throughput": "output_tokens_per_s"}


def _run_json(row: int, priced: PricedRun) -> dict[str, Any]:
    run, estimate = priced.run, priced.estimate
    times_ms = [time_s * 1e3 for time_s in estimate.latencies_s] if estimate else [None] * 3
    return {
        "row": row,
        "source": run.source,
        **{key: getattr(run.setup, key) for key in _SETUP_KEYS},
        "constants_of": priced.engine,
        **{f"predicted_{key}": time_ms for key, time_ms in zip(Latencies._fields, times_ms, strict=True)},
        "predicted_output_tokens_per_s": estimate and estimate.tokens_per_s,
        "measured_ttft_ms": run.measured.ttft_ms,
        "measured_tpot_ms": run.measured.tpot_ms,
        "measured_output_tokens_per_s": run.output_tokens_per_s,
        "errors": priced.errors,
        "measured_total_ms": run.total_ms,
        "error": priced.error,
        "reason": priced.reason,
    }


def compared(run: Mapping[str, Any], measure: str) -> tuple[float, float]:
    """The measured and the predicted figure of a run in the document."""
    return run[f"measured_{_FIGURES[measure]}"], run[f"predicted_{_FIGURES[measure]}"]


def validation_json(
    priced: Sequence[PricedRun], notes: Sequence[str], calibration: str | None
) -> dict[str, Any]:
    runs = [_run_json(row, run) for row, run in enumerate(priced, 1)]
    errors = {name: [run["errors"][name] for run in runs] for name in MEASURES}
    errors = {name: each for name, each in errors.items() if name == "time" or summarise(each).runs}
    summary: dict[str, Any] = {
        "runs": len(runs),
        "priced": sum(run.reason is None for run in priced),
        **{name: summarise(each)._asdict() for name, each in errors.items()},
    }
    for key in ("engine", "source", "device", "model"):
        summary[f"by_{key}"] = groups = defaultdict[str, dict[str, Any]](dict)
        for name, each in errors.items():
            for group, summed in summarise_by([run[key] for run in runs], each).items():
                groups[group][name] = summed._asdict()
    return {
        "kind": "inference",
        "calibration": calibration,
        "summary": summary,
        "runs": runs,
        "notes": list(notes),
    }


def calibration_json(
    calibration: InferenceCalibration,
    priced: Sequence[PricedRun],
    left_out_errors: Mapping[str, Sequence[float]],
    notices: Sequence[str],
) -> dict[str, Any]:
    """`left_out_errors` is by measure. The keys beside `errors` give the first measure that the runs have."""
    pairs = {
        name: (before, summarise(left_out_errors.get(name, ())))
        for name in MEASURES
        if (before := summarise(run.errors[name] for run in priced)).runs
    }
    before, after = next(iter(pairs.values()))
    notes = [
        f"{count} run(s) left out: {reason}" for reason, count in _reasons([run.reason for run in priced])
    ]
    notes += notices
    if untimed := sum(run.reason is None and run.error is None for run in priced):
        notes.append(f"{untimed} run(s) left out: they have no measurement.")
    if after.median is None:
        notes.append("Warning: one run leaves none to check the fit on.")
    elif after.median > (before.median or 0):
        notes.append(
            "Warning: on runs left out of the fit, this calibration does no better than the presets."
        )
    return {
        "kind": "inference",
        "name": calibration.name,
        "runs": sum(run.error is not None for run in priced),
        "error_before": before.median,
        "left_out_error": after.median,
        "errors": {
            name: {"before": first.median, "left_out": then.median} for name, (first, then) in pairs.items()
        },
        "engines": fits_to_json(calibration.fits),
        "notes": notes,
    }


def _reasons(reasons: Sequence[str | None]) -> list[tuple[str, int]]:
    return Counter(reason for reason in reasons if reason).most_common()


def print_validation(document: Mapping[str, Any]) -> None:
    summary, runs = document["summary"], document["runs"]
    constants = f"the calibration {document['calibration']!r}" if document["calibration"] else "the presets"
    say(f"{summary['runs']:,} inference run(s): {summary['priced']:,} priced with {constants}.")
    for measure, words in MEASURES.items():
        if measure not in summary or not summary[measure]["runs"]:
            continue
        groups = {"all": summary[measure]} | {
            f"{key} {name}": group[measure]
            for key in ("engine", "source" if measure == "time" else "model")
            for name, group in summary[f"by_{key}"].items()
            if group[measure]["runs"]
        }
        say()
        print_table(
            (words, "runs", "median error", "90th percentile", "bias"),
            (
                (name, g["runs"], percent(g["median"]), percent(g["p90"]), percent(g["bias"], "+"))
                for name, g in groups.items()
            ),
        )
    worst = sorted((run for run in runs if run["error"] is not None), key=lambda run: -abs(run["error"]))
    _print_runs("The largest errors:", worst[:_WORST_SHOWN])
    _print_runs("Without a measurement:", [run for run in runs if run["error"] is None and not run["reason"]])
    for reason, count in _reasons([run["reason"] for run in runs]):
        notice(f"{count} run(s) not priced: {reason}")
    print_notes(document["notes"])


def _print_runs(title: str, runs: Sequence[Mapping[str, Any]]) -> None:
    if not runs:
        return
    say(f"\n{title}")
    headers = ("row", "model", "device", "tp", "load", "tokens", "figure", "predicted", "measured", "error")
    print_table(headers, map(_run_cells, runs), left=(1, 2))


def _run_cells(run: Mapping[str, Any]) -> tuple[object, ...]:
    usual = "time" if run["batch"] else "tpot" if run["concurrency"] else "throughput"
    measure = next((name for name, error in run["errors"].items() if error is not None), usual)
    measured, predicted = compared(run, measure)
    return (
        *(run[key] for key in ("row", "model", "device", "tp")),
        run["batch"] or run["concurrency"] or "max",
        f"{run['input_len']}+{run['output_len']}",
        _FIGURES[measure].removeprefix("output_").replace("_per_", "/").replace("_", " "),
        f"{predicted:,.1f}",
        measured and f"{measured:,.1f}",
        percent(run["error"], "+"),
    )


def print_calibration(document: Mapping[str, Any]) -> None:
    say(f"Stored the inference calibration {document['name']!r}, fitted to {document['runs']:,} run(s).")
    for measure, errors in document["errors"].items():
        after = errors["left_out"]
        left_out = "" if after is None else f", and {after:.1%} on runs left out of the fit"
        say(f"Median error in {MEASURES[measure]}: {errors['before']:.1%} with the presets{left_out}.")
    for batching in ("static", "continuous"):
        engines = [fit for fit in document["engines"] if fit["batching"] == batching]
        for first in range(0, len(engines), _ENGINES_SIDE_BY_SIDE):
            fits = engines[first : first + _ENGINES_SIDE_BY_SIDE]
            rows: list[tuple[object, ...]] = [
                (name, *(f"{fit['constants'][name]:.4g}" for fit in fits)) for name in fits[0]["constants"]
            ]
            rows.append(("runs", *(fit["runs"] for fit in fits)))
            rows.append(("error, left out", *(percent(fit["error"]) for fit in fits)))
            say()
            print_table((f"{batching} batching", *(fit["engine"] for fit in fits)), rows)
    say("\nApply it with --calibration in stagewise infer or stagewise validate.")
    print_notes(document["notes"])
