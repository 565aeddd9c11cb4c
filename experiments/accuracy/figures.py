"""The figures of docs/accuracy.md, and the error ranges that candidates carry, from held-out predictions."""

import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from statistics import fmean, median

import numpy as np
from fitting import FULL_WEIGHT_RUNS, Tables

from pipeline.accuracy.calibration import Observation, fit_corrections
from pipeline.accuracy.prediction import predict
from pipeline.accuracy.scoring import RANKED_LAYOUTS, Scored, mean_regret, score_sources, summarise
from pipeline.frameworks.base import Framework
from pipeline.frameworks.registry import framework_of
from pipeline.planning.calibrated import corrected
from pipeline.planning.constants import MEASURED
from pipeline.report.terminal import percent
from pipeline.spec.runtime import Runtime

NOISY = ("nanotron", "ascend-modellink")
"""One timed step, and assumed layouts: their times count little in the fit, and not in the means."""
RANGE_COVERS = 0.8
NEAR = 1.1
CALIBRATED_ON, DRAWS, MOST_CHECKED, LEAST_RUNS = 8, 10, 60, 15


def by_source(scored: Iterable[Scored]) -> dict[str, list[Scored]]:
    grouped = defaultdict(list)
    for one in scored:
        grouped[one.run.source].append(one)
    return grouped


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


def print_figures(scored: Mapping[str, Sequence[Scored]], profiled: Sequence[Scored]) -> None:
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
    trials = (("nothing", CALIBRATED_ON), ("model", CALIBRATED_ON), ("source", 3), ("source", CALIBRATED_ON))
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


def error_tables(scored: Mapping[str, Sequence[Scored]], profiled: Sequence[Scored]) -> Tables:
    """A known framework's range is from models of another width; an unknown one's from another source."""
    by_framework = defaultdict(list)
    for one in scored["width"]:
        by_framework[framework_of(one.run.setup.framework).name].append(one)
    unknown = covering(scored["source"], "time_error")
    # One source says little about the next cluster, so no range is narrower than that of all together.
    least = covering([one for one in scored["width"] if one.run.source not in NOISY], "time_error")
    time = {name: max(covering(runs, "time_error"), least) for name, runs in sorted(by_framework.items())}
    counted = [one for one in scored["width"] if one.memory_kind == "allocated"]
    # Allocated bytes are predicted closely, but the allocator may need twice its usual slack.
    usual = summarise(one.memory_error for one in counted).p90 + Runtime().allocator_slack
    memory = {
        framework_of(one.run.setup.framework).name: usual for one in counted if one.memory_error is not None
    }
    return {
        "time_error": time | {MEASURED: covering(profiled, "time_error"), Framework.name: unknown},
        "tie_error": {Framework.name: tie_error(scored["model"])},
        "memory_error": memory | {MEASURED: usual, Framework.name: covering(scored["width"], "memory_error")},
    }
