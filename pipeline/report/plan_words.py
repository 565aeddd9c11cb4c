"""A plan and its figures in plain words, rounded to what is known."""

from math import floor, log10
from typing import Any

from pipeline.report.plan_json import run_figures
from pipeline.spec.problem import NO_LIMIT_BYTES, Job
from pipeline.spec.result import Candidate, Search
from pipeline.spec.schedule import ONE_F_ONE_B
from pipeline.spec.strategy import Layout, Strategy
from pipeline.spec.units import GIB

_SHARDED = ("", "distributed optimizer", "ZeRO 2", "FSDP (ZeRO 3)")
_USUAL = (_SHARDED[1], "overlap on", "uneven split")
"""A table names only what departs from these."""
_DISPATCHERS = {"deepep": "DeepEP", "hybridep": "HybridEP", "allgather": "all-gather dispatch"}


def about(value: float, digits: int = 3) -> str:
    """To that many significant digits: 1,170 or 0.85."""
    places = digits - 1 - floor(log10(value)) if value > 0 else 0
    return f"{round(value, places):,.{max(places, 0)}f}"


def whole_gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:.0f}" if size_bytes >= 10 * GIB else about(size_bytes / GIB, 2)


def device_word(job: Job) -> str:
    return "an NPU" if job.generation.startswith("ascend") else "a GPU" if job.generation else "a device"


def layout_words(layout: Layout) -> str:
    """'TP4 PP8 VP6 DP2', without the sizes that are 1."""
    sizes = {
        "TP": layout.tp,
        "CP": layout.cp,
        "PP": layout.pp,
        "VP": layout.vpp,
        "DP": layout.dp,
        "EP": layout.ep,
    }
    words = [f"{axis}{size}" for axis, size in sizes.items() if size > 1]
    words += [f"ETP{layout.etp}"] * (layout.etp > 1 if layout.ep > 1 else layout.etp != layout.tp)
    return " ".join(words) or "on one device"


def choice_words(strategy: Strategy, brief: bool = False) -> list[str]:
    """All else that makes the plan. Sequence parallelism goes with tp unless it says otherwise."""
    layout, recompute = strategy.layout, strategy.recompute
    modules = (
        f"{len(layout.modules)} modules" if brief and len(layout.modules) > 1 else "+".join(layout.modules)
    )
    recomputed = {
        "none": "",
        "selective": f"recompute {modules}" if layout.recompute_modules else "selective recompute",
        "full": "full recompute",
    }
    by_count = (
        "recompute by stage" if "," in recompute else f"recompute {recompute} layer{'s' * (recompute != '1')}"
    )
    words = (
        "no sequence parallelism" * (layout.tp > 1 and not layout.sp),
        f"{layout.schedule} schedule" * (layout.schedule != ONE_F_ONE_B),
        f"sharded in groups of {layout.dp_shard}" * (layout.dp_shard is not None),
        f"micro-batch {layout.micro_batch}" * (layout.micro_batch > 1),
        _SHARDED[layout.zero] * (layout.dp * layout.cp > 1),
        f"overlap {'on' if layout.overlap else 'off'}" * (layout.devices > 1),
        _DISPATCHERS.get(layout.dispatcher or "", ""),
        "expert overlap" * layout.ep_overlap,
        recomputed.get(recompute, by_count),
        f"offload {layout.offload}" * (layout.offload != "none"),
        "uneven split" * (len(set(strategy.layers_per_chunk)) > 1),
    )
    if not brief:
        return [word for word in words if word]
    unsharded = "no distributed optimizer" * (layout.zero == 0 and layout.dp * layout.cp > 1)
    return [word for word in (unsharded, *words) if word and word not in _USUAL]


def plan_words(strategy: Strategy) -> str:
    return ", ".join([layout_words(strategy.layout), *choice_words(strategy)])


def headline(search: Search, candidate: Candidate) -> list[str]:
    """The answer: what to launch, how fast it goes, and with a budget, how long the run takes."""
    job = search.problem.job
    spread = (candidate.step_time_high_s - candidate.step_time_low_s) / 2 / max(candidate.step_time_s, 1e-30)
    limit = "" if job.memory_limit_bytes == NO_LIMIT_BYTES else f" of {whole_gib(job.memory_limit_bytes)}"
    is_low = job.training.precision not in (None, "bf16")
    figures = [
        f"about {about(candidate.tokens_per_device_s)} tokens/s {device_word(job)} (±{spread:.0%})",
        "" if candidate.mfu is None else f"{candidate.mfu:.0%} MFU" + " (of the 16-bit peak)" * is_low,
        f"{whole_gib(candidate.peak_memory_bytes)}{limit} GiB" + " (tight)" * candidate.at_risk,
        f"{about(candidate.step_time_s, 2)} s a step",
    ]
    lines = [f"Launch {plan_words(candidate.strategy)}", ", ".join(filter(None, figures))]
    return lines + ([run_words(search, candidate)] if search.budget else [])


def run_words(search: Search, candidate: Candidate) -> str:
    run, budget = run_figures(search, candidate), search.budget
    assert budget
    text = f"The run takes {duration_words(run)} and {about(run['device_hours'], 2)} device-hours"
    text += "" if run["cost"] is None else f", and costs {spread_words(run, 'cost')}"
    if budget.deadline_days is None:
        return f"{text}."
    return f"{text}. It {deadline_words(run, budget.deadline_days)} the deadline."


def spread_words(run: dict[str, Any], name: str, unit: str = "") -> str:
    return f"{about(run[name], 2)}{unit} ({about(run[f'{name}_low'], 2)} to {about(run[f'{name}_high'], 2)})"


def duration_words(run: dict[str, Any]) -> str:
    """In hours under two days, as most fine-tuning is."""
    if run["days"] >= 2:
        return spread_words(run, "days", " days")
    hours = {f"hours{end}": 24 * run[f"days{end}"] for end in ("", "_low", "_high")}
    return spread_words(hours, "hours", " hours")


def deadline_words(run: dict[str, Any], deadline_days: float) -> str:
    return (
        "meets"
        if run["days_high"] <= deadline_days
        else "may miss"
        if run["days"] <= deadline_days
        else "misses"
    )
