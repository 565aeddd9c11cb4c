"""A search's ranking, and one candidate stage by stage."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from pipeline.report.plan_json import rejection_counts
from pipeline.report.plan_terms import decimals_for, print_terms
from pipeline.report.terminal import duration, gib, print_table, say
from pipeline.spec.problem import NO_LIMIT_BYTES, Problem
from pipeline.spec.result import Candidate, Search, Stage
from pipeline.spec.schedule import ONE_F_ONE_B
from pipeline.spec.units import GIB

_SPLIT_WIDTH = 16
_MARKS = {
    "=": "too close to rank 1 to tell apart",
    "*": "Pareto front of time and memory",
    "!": "at risk: near the limit",
}


def compact(values: Iterable[int]) -> str:
    """7,8,8,8,7 as 7,8x3,7."""
    runs = [(value, len(list(run))) for value, run in groupby(values)]
    return ",".join(
        f"{value}x{times}" if times > 2 else ",".join([str(value)] * times) for value, times in runs
    )


def _split(candidate: Candidate) -> str:
    text = compact(candidate.strategy.layers_per_stage)
    return text if len(text) <= _SPLIT_WIDTH else text[: text.rindex(",", 0, _SPLIT_WIDTH - 2) + 1] + ".."


def _recompute(candidate: Candidate) -> str:
    recompute = candidate.strategy.recompute
    return "stage" if "," in recompute else {"none": "-", "selective": "sel"}.get(recompute, recompute)


def _marks(candidate: Candidate) -> str:
    return "=" * candidate.tie + "*" * candidate.pareto + "!" * candidate.at_risk


def _basis(candidate: Candidate) -> str:
    return f"{candidate.block_label[:3]}/{candidate.link_label[:3]}"


def ranking_table(candidates: Sequence[Candidate]) -> tuple[list[str], list[list[str]]]:
    """Axes that no row uses are left out."""
    layouts = [candidate.strategy.layout for candidate in candidates]
    decimals = decimals_for(min(candidate.step_time_s for candidate in candidates))

    def axis(name: str) -> Callable[[Candidate], object]:
        return lambda candidate: getattr(candidate.strategy.layout, name)

    columns: list[tuple[str, Callable[[Candidate], object], bool]] = [
        ("#", lambda c: c.rank, True),
        ("tp", lambda c: f"{c.strategy.layout.tp}{'s' * c.strategy.layout.sp}", True),
        ("cp", axis("cp"), any(layout.cp > 1 for layout in layouts)),
        ("ep", axis("ep"), any(layout.ep > 1 for layout in layouts)),
        ("etp", axis("etp"), any(layout.etp != layout.tp for layout in layouts)),
        ("pp", axis("pp"), True),
        ("vpp", axis("vpp"), any(layout.vpp > 1 for layout in layouts)),
        ("schedule", axis("schedule_name"), any(layout.schedule != ONE_F_ONE_B for layout in layouts)),
        ("dp", axis("dp"), True),
        ("mb", axis("micro_batch"), True),
        ("zero", axis("zero"), True),
        ("rec", _recompute, True),
        ("layers", _split, True),
        ("step s", lambda c: f"{c.step_time_s:.{decimals}f}", True),
        ("tok/s/dev", lambda c: f"{c.tokens_per_device_s:,.0f}", True),
        ("MFU", lambda c: f"{c.mfu:.1%}", all(c.mfu is not None for c in candidates)),
        ("GiB", lambda c: gib(c.peak_memory_bytes), True),
        ("basis", _basis, True),
        ("", _marks, True),
    ]
    shown = [(header, cell) for header, cell, wanted in columns if wanted]
    return [header for header, _ in shown], [[str(cell(c)) for _, cell in shown] for c in candidates]


def describe_job(problem: Problem) -> str:
    job, profile = problem.job, problem.profile
    limit = "" if job.memory_limit_bytes == NO_LIMIT_BYTES else f", limit {gib(job.memory_limit_bytes)} GiB"
    return (
        f"{profile.name} ({profile.source}) on {job.nodes} x {job.devices_per_node} devices: global batch "
        f"{job.global_batch}, sequence {job.seq_len}{limit}, target {job.target}"
    )


def worth_a_row(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Each layout's fastest split and, where that is at risk, the fastest that is not."""
    safe, rows = set(), []
    for candidate in candidates:
        layout = candidate.strategy.layout
        if not candidate.leaner or (layout not in safe and not candidate.at_risk):
            rows.append(candidate)
        if not candidate.at_risk:
            safe.add(layout)
    return rows


def print_ranking(search: Search, top: int, every_split: bool = False) -> None:
    """Unless `every_split`, leaner splits do not crowd other layouts out of a table that is cut short."""
    result = search.result
    say(describe_job(search.problem))
    if not result.candidates:
        return
    whole = every_split or top >= len(result.candidates)
    shown = (result.candidates if whole else worth_a_row(result.candidates))[:top]
    say()
    headers, rows = ranking_table(shown)
    print_table(headers, rows, left=(headers.index("layers"), len(headers) - 1))
    labels = dict.fromkeys(label for c in shown for label in (c.block_label, c.link_label))
    marks = [f"{mark} {meaning}" for mark, meaning in _MARKS.items() if any(mark in row[-1] for row in rows)]
    say()
    say("s: sequence parallel; rec: layers recomputed per chunk (sel: selective); 8x3: three stages of 8")
    say(f"basis of blocks/links: {', '.join(f'{label[:3]} {label}' for label in labels)}")
    say("; ".join(marks))
    if shown[-1].rank > len(shown):
        say(f"Skipped ranks are leaner splits of these layouts; --top {len(result.candidates)} prints all.")
    best, counts = result.candidates[0], rejection_counts(search)
    rejected = ", ".join(
        f"{reason} {count:,}" for reason, count in sorted(counts.items(), key=lambda c: -c[1])
    )
    say()
    say(f"Best: {best.strategy.describe()}, {_step(best)}")
    say(
        f"{len(result.candidates):,} candidates in {result.search_seconds:.2f} s"
        + (f"; rejected: {rejected}" if rejected else "")
    )


def _step(candidate: Candidate) -> str:
    scale, unit = (1, "s") if candidate.step_time_s >= 1 else (1e3, "ms")
    bounds = (scale * candidate.step_time_low_s, scale * candidate.step_time_high_s)
    low, high = (f"{bound:,.0f}" if bound >= 100 else f"{bound:.3g}" for bound in bounds)
    return f"predicted {duration(candidate.step_time_s)} a step (likely {low} to {high} {unit})"


def stage_tables(candidate: Candidate) -> list[tuple[list[str], list[list[str]]]]:
    """Time, then memory."""

    def times(stage: Stage) -> list[str]:
        per_micro_batch = (stage.forward_s, stage.backward_s, stage.recompute_s, stage.send_s, stage.time_s)
        cells = (
            f"{1e3 * time_s:,.2f}" for time_s in (*per_micro_batch, stage.gradient_sync_s, stage.optimizer_s)
        )
        layers = "+".join(map(str, candidate.strategy.chunks_of(stage.stage)))
        return [str(stage.stage), layers, str(stage.recompute_layers), *cells]

    def sizes(stage: Stage) -> list[str]:
        state = (stage.weight_bytes, stage.gradient_bytes, stage.optimizer_bytes)
        parts = (
            *state,
            stage.activation_bytes,
            stage.recompute_bytes,
            stage.workspace_bytes,
            stage.memory_bytes,
        )
        return [str(stage.stage), *(f"{size / GIB:,.2f}" for size in parts)]

    passes = ["forward", "backward", "recompute", "send", "total"]
    parts = ["weights", "gradients", "optimizer", "activations", "recompute", "workspace", "total"]
    return [
        (
            ["stage", "layers", "recomputed", *passes, "gradient sync", "optimizer"],
            list(map(times, candidate.stages)),
        ),
        (["stage", *parts], list(map(sizes, candidate.stages))),
    ]


def fit_verdict(problem: Problem, candidate: Candidate) -> str:
    limit_bytes = problem.job.memory_limit_bytes
    tightest = max(candidate.stages, key=lambda stage: stage.memory_bytes)
    needs = f"Stage {tightest.stage} is the tightest, at {gib(tightest.memory_bytes)} GiB"
    if limit_bytes == NO_LIMIT_BYTES:
        return f"{needs}."
    margin = gib(abs(limit_bytes - tightest.memory_bytes))
    if not candidate.fits:
        return f"It does not fit. {needs}: {margin} GiB over the limit."
    risk = " That is within the error of the memory model, so it is at risk." * candidate.at_risk
    return f"It fits. {needs}: {margin} GiB under the limit.{risk}"


def print_candidate(problem: Problem, candidate: Candidate, parameters: int | None = None) -> None:
    say(describe_job(problem))
    if parameters:
        say(f"The model has {parameters:,} parameters.")
    say(f"{candidate.strategy.describe()}: {_step(candidate)}")
    mfu = "" if candidate.mfu is None else f", MFU {candidate.mfu:.1%}"
    say(
        f"{candidate.tokens_per_device_s:,.0f} tokens/s a device{mfu}. Block costs are "
        f"{candidate.block_label}, "
        f"link costs {candidate.link_label}."
    )
    say()
    print_terms(problem.job, candidate)
    titles = ("Milliseconds per micro-batch; the last two columns are per step:", "Memory in GiB:")
    for title, (headers, rows) in zip(titles, stage_tables(candidate), strict=True):
        say()
        say(title)
        print_table([f" {header}" for header in headers], rows, left=())
    say()
    say(fit_verdict(problem, candidate))
