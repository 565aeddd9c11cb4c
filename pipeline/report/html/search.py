"""The report of a search: one HTML file that needs no network."""

from collections import Counter
from collections.abc import Sequence

from pipeline.history.environment import search_facts
from pipeline.launch.recipe import launch_recipe
from pipeline.report.html.answer import answer_html
from pipeline.report.html.page import (
    Html,
    bullets,
    card,
    chart,
    code_html,
    join,
    page,
    side_by_side,
    table,
    tag,
    tiles,
)
from pipeline.report.html.plan import block_curve_cards, link_curve_cards, memory_card, timeline_cards
from pipeline.report.html.terms import terms_cards
from pipeline.report.plan import compact
from pipeline.report.plots.search import pareto_figure
from pipeline.report.terminal import duration, gib, percent, short_id
from pipeline.search.nearest import nearest_miss
from pipeline.search.recommend import best_of_families
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem
from pipeline.spec.result import Candidate, RejectedLayout, Search

DETAILED_PLANS = 5
"""So many of the fastest plans, and of the best of their families, get charts of their own."""


def search_html(search: Search, rank: int | None = None) -> str:
    """The page opens on the candidate of this rank, or else on the recommended one."""
    info, job = search.problem.profile, search.problem.job
    title = f"{info.model} on {job.devices:,} × {info.device or 'device'}"
    subtitle = (
        f"Search {search.name or search.search_id} · profile {info.name} ({info.source}) · "
        f"global batch {job.global_batch:,} × {job.seq_len:,} tokens · {job.target}"
    )
    notes = list(dict.fromkeys((*info.notes, *search.result.notes)))
    inputs = {"search_id": search.search_id, "created_at": search.created_at, "author": search.author}
    return page(
        title,
        subtitle,
        answer_html(search),
        _plans(search, rank or chosen.rank) if (chosen := search.result.recommended) else None,
        link_curve_cards([search.problem.curves.links], job.devices),
        card("Assumptions", None, bullets(notes)) if notes else None,
        _rejections(search),
        card("Inputs", None, table(("input", "value"), (inputs | search_facts(search)).items(), left=(0, 1))),
    )


def _plans(search: Search, rank: int) -> Html:
    problem, candidates = search.problem, search.result.candidates
    leading = {each.rank for each in best_of_families(candidates, DETAILED_PLANS)} | {rank}
    detailed = [each for each in candidates if each.rank <= DETAILED_PLANS or each.rank in leading]
    limit_bytes = problem.job.memory_limit_bytes
    pareto = card(
        "Time against memory",
        "No candidate is both faster and leaner than one on the front.",
        chart(pareto_figure(candidates, limit_bytes), "pareto"),
    )

    def per_plan(contents: Sequence[Html]) -> Html:
        return tag(
            "div",
            *(
                tag("div", content, data_plan=each.rank, class_="chosen" if each.rank == rank else None)
                for each, content in zip(detailed, contents, strict=True)
            ),
        )

    return join(
        (
            _ranking(search, {each.rank for each in detailed}, rank),
            per_plan([join((_headline(problem, each), _recipe(search, each))) for each in detailed]),
            per_plan([terms_cards(problem.job, each, _rival(each, candidates)) for each in detailed]),
            side_by_side(
                pareto, per_plan([memory_card(problem, each, f"rank {each.rank}") for each in detailed])
            ),
            per_plan([_details(search, each) for each in detailed]),
        )
    )


def _headline(problem: Problem, plan: Candidate) -> Html:
    likely = f"likely {duration(plan.step_time_low_s)} to {duration(plan.step_time_high_s)}"
    mfu = "MFU unknown" if plan.mfu is None else f"MFU {plan.mfu:.1%}"
    limit = f"of {gib(problem.job.memory_limit_bytes)} GiB" + (", tight" if plan.at_risk else "")
    return tiles(
        (
            (f"Predicted step time, rank {plan.rank}", duration(plan.step_time_s), likely),
            ("Tokens per device and second", f"{plan.tokens_per_device_s:,.0f}", mfu),
            ("Peak memory", f"{gib(plan.peak_memory_bytes)} GiB", limit),
            ("Pipeline bubble", f"{plan.bubble_s / plan.step_time_s:.1%}", "of the step"),
        )
    )


def _ranking(search: Search, detailed: set[int], chosen: int) -> Html:
    candidates = search.result.candidates
    best_s, chosen_rank = candidates[0].step_time_s, (search.result.recommended or candidates[0]).rank

    def row(plan: Candidate) -> tuple[object, ...]:
        split = compact(plan.strategy.layers_per_stage)
        return (
            plan.rank,
            plan.strategy.describe(),
            tag("span", split, title=split),
            duration(plan.step_time_s),
            f"{plan.step_time_s / best_s - 1:+.1%}",
            f"{plan.tokens_per_device_s:,.0f}",
            percent(plan.mfu),
            gib(plan.peak_memory_bytes),
            plan.label,
            _marks(plan, chosen_rank),
        )

    headers = (
        "rank",
        "strategy",
        "layers per stage",
        "step",
        "to best",
        "tokens/s/device",
        "MFU",
        "peak GiB",
    )
    attributes = [
        {"data_rank": each.rank, "class_": "chosen" if each.rank == chosen else None}
        if each.rank in detailed
        else {}
        for each in candidates
    ]
    return card(
        f"Ranking of {len(candidates):,} candidates",
        "Click a row with a blue rank to chart it. A plan that ties is too close to rank 1 to tell apart.",
        table((*headers, "evidence", "marks"), map(row, candidates), (1, 2, 8, 9), attributes, "ranking"),
    )


def _marks(plan: Candidate, recommended_rank: int) -> str:
    holds = {
        "recommended": plan.rank == recommended_rank,
        "ties": plan.tie,
        "Pareto": plan.pareto,
        "leaner": plan.leaner,
        "tight": plan.at_risk,
    }
    return ", ".join(mark for mark, applies in holds.items() if applies)


def _rival(plan: Candidate, candidates: Sequence[Candidate]) -> Candidate | None:
    """The plan to set beside this one: the fastest, and beside the fastest the runner-up."""
    return next((each for each in candidates if each.rank != plan.rank), None)


def _details(search: Search, plan: Candidate) -> Html:
    problem, plans = search.problem, filter(None, (plan, _rival(plan, search.result.candidates)))
    timelines = timeline_cards({f"rank {each.rank}": (problem, each) for each in plans})
    return join((timelines, block_curve_cards([problem], plan.strategy.layout)))


def _recipe(search: Search, plan: Candidate) -> Html:
    title = f"Launch recipe, rank {plan.rank}"
    try:
        recipe = launch_recipe(search.problem, plan.strategy, search.result.notes)
    except InputError as error:
        return card(title, str(error))
    caption = (
        f"For {search.problem.job.target}. From stagewise export {short_id(search.search_id)}:{plan.rank}"
    )
    notes = bullets(recipe.notes) if recipe.notes else None
    return card(title, caption, code_html(recipe.text.rstrip(), "recipe"), notes)


def _rejections(search: Search) -> Html | None:
    if not (rejections := search.result.rejections):
        return None
    examples = {each.reason: each for each in rejections}
    if nearest := nearest_miss(search.problem, search.space.recompute, rejections):
        over_bytes = nearest.peak_memory_bytes - search.problem.job.memory_limit_bytes
        why = f"needs {gib(nearest.peak_memory_bytes)} GiB, {gib(max(over_bytes, 0))} GiB over the limit"
        examples["memory"] = RejectedLayout(nearest.strategy.layout, "memory", why)
    rows = [
        (reason, f"{count:,}", examples[reason].layout.describe(), examples[reason].detail)
        for reason, count in Counter(each.reason for each in rejections).most_common()
    ]
    return card(
        f"{len(rejections):,} layouts left out",
        "The example for memory is the nearest miss.",
        table(("reason", "layouts", "example", "why"), rows, left=(0, 2, 3)),
    )
