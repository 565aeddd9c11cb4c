"""The figures of docs/accuracy.md, and the error ranges that candidates carry, from held-out predictions."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from math import log1p
from statistics import fmean, median

import numpy as np
from fitting import FULL_WEIGHT_RUNS, NOISY, Tables, family

from pipeline.accuracy.calibration import Observation, fit_corrections
from pipeline.accuracy.prediction import predict
from pipeline.accuracy.scoring import RANKED_LAYOUTS, Scored, mean_regret, score_sources, summarise
from pipeline.frameworks.base import Framework
from pipeline.frameworks.megatron import Megatron
from pipeline.planning.calibrated import corrected
from pipeline.planning.constants import MEASURED, error_kind
from pipeline.report.terminal import percent
from pipeline.spec.runtime import Runtime

RANGE_COVERS = 0.8
NEAR = 1.1
CALIBRATED_ON, DRAWS, MOST_CHECKED, LEAST_RUNS = 8, 5, 40, 15


def by_source(scored: Iterable[Scored]) -> dict[str, list[Scored]]:
    grouped = defaultdict(list)
    for one in scored:
        grouped[one.run.source].append(one)
    return grouped


def kind_of(one: Scored) -> str:
    return error_kind(one.prediction.case.framework, bool(one.run.setup.widths.experts))


def is_modern(one: Scored) -> bool:
    return one.run.origin.startswith("modern")


def group_of(one: Scored) -> str:
    """The row of the table for modern.csv. The first two are pretraining on Megatron core, no hybrids."""
    setup, framework = one.run.setup, one.prediction.case.framework
    if not issubclass(framework, Megatron):
        return framework.name
    if setup.task not in (None, "pretrain"):
        return "fine-tuning"
    return "hybrid" if setup.widths.layer_pattern else kind_of(one)


def in_range(one: Scored, error: float) -> bool:
    return abs(log1p(one.time_error)) <= log1p(error)


def print_modern(scored: Mapping[str, Sequence[Scored]], ranges: Mapping[str, float]) -> None:
    timed = {
        by: [one for one in runs if is_modern(one) and one.time_error is not None]
        for by, runs in scored.items()
    }

    def row(name: str, is_in: Callable[[Scored], bool]) -> tuple[object, ...]:
        own = {by: list(filter(is_in, runs)) for by, runs in timed.items()}
        errors = {by: summarise(one.time_error for one in runs) for by, runs in own.items()}
        held = [fmean(in_range(one, ranges[kind_of(one)]) for one in own[by]) for by in ("model", "device")]
        models = len({family(one.run) for one in own["model"]})
        shares = [*(error.median for error in errors.values()), errors["model"].p90, *held]
        shares.append(fmean(one.prediction.fits for one in own["model"]))
        return name, errors["model"].runs, models, *map(percent, shares)

    def is_main(one: Scored) -> bool:
        return group_of(one) in ("dense", "moe")

    rows = [
        row(name, lambda one, name=name: group_of(one) == name)
        for name in sorted(set(map(group_of, timed["model"])))
    ]
    for device in sorted({one.run.setup.device for one in timed["model"] if is_main(one)}):
        rows.append(row(device, lambda one, device=device: is_main(one) and one.run.setup.device == device))
    rows.append(row("dense and moe", is_main))
    print_table(
        (
            "modern.csv",
            "runs",
            "models",
            *scored,
            "90th (model)",
            "in range (model)",
            "(device)",
            "said to fit",
        ),
        rows,
    )
    for name, runs in (("modern.csv", filter(is_modern, scored["model"])), ("both files", scored["model"])):
        fits = [one.prediction.fits for one in runs if one.run.measured.status == "ok"]
        print(f"\n{name}: {sum(fits)} of the {len(fits)} runs that ran are said to fit.")


def calibrated_error(scored: Sequence[Scored], runs: int) -> float:
    """The median error on a source's other runs after calibrating on a few: the mean over seeded draws."""
    timed = [one for one in scored if one.time_error is not None]
    medians = []
    for seed in range(DRAWS):
        drawn = random.Random(seed).sample(timed, min(len(timed), runs + MOST_CHECKED))
        by = fit_corrections(
            [Observation(one.prediction, one.run.measured) for one in drawn[:runs]]
        ).corrections
        cases = [(one.run, one.prediction.case) for one in drawn[runs:]]
        after = [Scored(run, predict(case, corrected(case.problem.runtime, by))) for run, case in cases]
        medians.append(median(abs(one.time_error) for one in after))
    return fmean(medians)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for row in (headers, ["---"] * len(headers), *rows):
        print("| " + " | ".join("" if cell is None else str(cell) for cell in row) + " |")


def print_shares(headers: Sequence[str], by_name: Mapping[str, Sequence[float]]) -> None:
    counted = np.mean([row for name, row in by_name.items() if name not in NOISY], axis=0)
    rows = [(name, *map(percent, row)) for name, row in {**by_name, "**mean**": counted}.items()]
    print_table(headers, rows)


def print_figures(scored: Mapping[str, Sequence[Scored]], profiled: Sequence[Scored], ranges: Tables) -> None:
    print_modern({by: runs for by, runs in scored.items() if by != "source"}, ranges["time_error"])
    scored = {
        by: [one for one in runs if not is_modern(one)] for by, runs in scored.items() if by != "device"
    }
    scores = {by: {score.source: score for score in score_sources(runs)} for by, runs in scored.items()}
    sources = list(scores["nothing"])
    print_shares(
        ("median error in time, leaving out", *scores, "90th percentile (model)"),
        {
            name: [*(scores[by][name].time.median for by in scores), scores["model"][name].time.p90]
            for name in sources
        },
    )
    large = [name for name in sources if scores["model"][name].time.runs >= LEAST_RUNS]
    trials = (("source", 3), ("source", CALIBRATED_ON))
    print_shares(
        ("calibrated", *(f"{by} left out, {runs} runs" for by, runs in trials)),
        {
            name: [calibrated_error(by_source(scored[by])[name], runs) for by, runs in trials]
            for name in large
        },
    )
    ranked = [name for name in sources if scores["model"][name].regret is not None]
    sweeps = {name: sum(s.layouts >= RANKED_LAYOUTS for s in scores["model"][name].sweeps) for name in ranked}
    rows = [(name, sweeps[name], *(percent(scores[by][name].regret) for by in scores)) for name in ranked]
    means = [fmean(scores[by][name].regret for name in ranked) for by in scores]
    pooled = [mean_regret(sweep for name in ranked for sweep in scores[by][name].sweeps) for by in scores]
    rows += [
        ("mean of sources", None, *map(percent, means)),
        ("mean of sweeps", sum(sweeps.values()), *map(percent, pooled)),
    ]
    print_table(("regret, leaving out", "sweeps", *scores), rows)
    print_table(
        (
            "memory",
            "leaving out",
            "counter",
            "median",
            "90th percentile",
            "verdicts",
            "right",
            "wrong fits",
            "wrong no",
        ),
        (
            (
                name,
                by,
                kind,
                percent(errors.median),
                percent(errors.p90),
                score.verdicts,
                percent(score.verdict_accuracy),
                score.wrong_fits,
                score.wrong_does_not_fit,
            )
            for name in sources
            for by, score in ((by, scores[by][name]) for by in scores)
            for kind, errors in score.memory.items()
        ),
    )
    errors = {
        "time": summarise(one.time_error for one in profiled),
        "memory": summarise(one.memory_error for one in profiled),
    }
    print_table(
        ("from a measured profile", "runs", "median", "90th percentile"),
        ((name, one.runs, percent(one.median), percent(one.p90)) for name, one in errors.items()),
    )


def covering(scored: Iterable[Scored], error: str) -> float | None:
    """The error that most runs stay within, where no source weighs more than in the fit."""
    groups = [[getattr(one, error) for one in runs] for runs in by_source(scored).values()]
    groups = [[abs(value) for value in group if value is not None] for group in groups]
    weighted = sorted((value, min(1, FULL_WEIGHT_RUNS / len(group))) for group in groups for value in group)
    if not weighted:
        return None
    values, weights = np.array(weighted).T
    return float(values[np.searchsorted(weights.cumsum(), RANGE_COVERS * weights.sum())])


def tie_error(scored: Iterable[Scored]) -> float:
    """The median error of the ratio between two layouts that are both near a sweep's best."""
    misses = defaultdict(list)
    for source, runs in by_source(one for one in scored if one.time_error is not None).items():
        for sweep in {one.run.sweep for one in runs}:
            own = [one for one in runs if one.run.sweep == sweep]
            best_s = min(one.prediction.step_time_s for one in own)
            near = [one.time_error for one in own if one.prediction.step_time_s < NEAR * best_s]
            misses[source] += [abs((1 + first) / (1 + second) - 1) for first, second in combinations(near, 2)]
    return median(median(values) for values in misses.values() if values)


def time_range(scored: Iterable[Scored]) -> float:
    """The factor, less 1, that most runs lie within."""
    errors = [abs(log1p(one.time_error)) for one in scored if one.time_error is not None]
    return float(np.expm1(np.quantile(errors, RANGE_COVERS)))


def error_tables(
    scored: Mapping[str, Sequence[Scored]], profiled: Sequence[Scored], borrowed: Sequence[Scored]
) -> Tables:
    """Megatron's ranges are from models and devices left out, an unknown framework's from sources."""
    by_kind = defaultdict(list)
    for one in scored["model"] + [
        one for one in scored["device"] if one.prediction.case.framework.fused_kernels
    ]:
        by_kind[kind_of(one)].append(one)
    # A framework's few sources say little about the next cluster, so none is narrower than all together.
    others = [one for one in scored["model"] if not one.prediction.case.framework.fused_kernels]
    least = covering([one for one in others if one.run.source not in NOISY], "time_error")
    time = {
        kind: time_range(runs) if kind in ("dense", "moe") else max(time_range(runs), least)
        for kind, runs in sorted(by_kind.items())
    }
    unfused = [one for one in scored["source"] if not one.prediction.case.framework.fused_kernels]
    time |= {
        MEASURED: covering(profiled, "time_error"),
        Framework.name: covering(unfused, "time_error"),
        "borrowed": max(time_range(borrowed) ** 2 - time["dense"] ** 2, 0) ** 0.5,
    }
    # Modern runs do not state their optimizer, so they say nothing of how well bytes are counted.
    older = [one for one in scored["model"] if not is_modern(one)]
    counted = summarise(one.memory_error for one in older if one.memory_kind == "allocated")
    # Allocated bytes are predicted closely, but the allocator may need twice its usual slack.
    memory = dict.fromkeys(("dense", "moe", MEASURED), counted.p90 + Runtime().allocator_slack)
    return {
        "time_error": time,
        "tie_error": {Framework.name: tie_error(older)},
        "memory_error": memory | {Framework.name: covering(older, "memory_error")},
    }
