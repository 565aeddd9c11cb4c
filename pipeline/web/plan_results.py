"""What the training tab shows of a search, and of the candidate that is picked."""

from collections.abc import Sequence
from urllib.parse import quote

from pipeline.launch.recipe import launch_recipe
from pipeline.report.html.page import Html, code_html, join, tag, tiles
from pipeline.report.inference import Section
from pipeline.report.ingest import counted
from pipeline.report.plan import compact, describe_job, fit_verdict
from pipeline.report.terminal import duration, gib, short_id
from pipeline.spec.result import Candidate, Search
from pipeline.web.form import Form
from pipeline.web.results import command_html, notes_html, section_html

_SHOWN = 10


def picks(searches: Sequence[Search]) -> list[tuple[str, str]]:
    """Each candidate as the list shows it, and as SEARCH:RANK. The one to show first comes first."""
    return [
        (
            f"{counted(search.problem.job.nodes, 'node')}, " * (len(searches) > 1)
            + f"{plan.rank}. {plan.strategy.describe()}",
            f"{search.search_id}:{plan.rank}",
        )
        for search in searches
        for plan in search.result.candidates
    ]


def ranking_html(search: Search, form: Form) -> Html:
    def row(plan: Candidate) -> tuple[object, ...]:
        marks = {"tie": plan.tie, "Pareto": plan.pareto, "at risk": plan.at_risk}
        return (
            *(plan.rank, plan.strategy.describe(), compact(plan.strategy.layers_per_stage)),
            *(duration(plan.step_time_s), f"{plan.tokens_per_device_s:,.0f}", plan.mfu and f"{plan.mfu:.1%}"),
            *(gib(plan.peak_memory_bytes), ", ".join(mark for mark, holds in marks.items() if holds)),
        )

    candidates = search.result.candidates
    headers = ("rank", "strategy", "layers per stage", "step", "tokens/s a device", "MFU", "GiB", "")
    title = f"The best {min(_SHOWN, len(candidates))} of {len(candidates):,} candidates"
    best = Section(title, headers, list(map(row, candidates[:_SHOWN])), (1, 2, 7))
    return join(
        (
            tag("h3", describe_job(search.problem)),
            section_html(best) if candidates else tag("p", "Nothing fits.", class_="too-large"),
            form.notes(search.result.notes),
        )
    )


def candidate_html(search: Search, plan: Candidate, form: Form) -> Html:
    problem, reference = search.problem, f"{search.search_id}:{plan.rank}"
    recipe = launch_recipe(problem, plan.strategy, search.result.notes)
    likely = f"likely {duration(plan.step_time_low_s)} to {duration(plan.step_time_high_s)}"
    figures = (
        (f"Predicted step, rank {plan.rank}", duration(plan.step_time_s), likely),
        ("Tokens per device and second", f"{plan.tokens_per_device_s:,.0f}", f"from {plan.label} figures"),
        (
            "Peak memory",
            f"{gib(plan.peak_memory_bytes)} GiB",
            f"of {gib(problem.job.memory_limit_bytes)} GiB",
        ),
    )
    # The file is inside the link, so it cannot be another plan's than the one shown.
    download = tag(
        "a",
        f"Download the launch recipe of rank {plan.rank}",
        href=f"data:text/plain;charset=utf-8,{quote(recipe.text)}",
        download=f"plan-{short_id(search.search_id)}-{plan.rank}.{'sh' if recipe.is_script else 'txt'}",
        class_="download",
    )
    return join(
        (
            tag("p", form.reword(fit_verdict(problem, plan)), class_="fits"),
            tiles(figures),
            tag("h4", f"Launch recipe for {problem.job.target}"),
            code_html(recipe.text.rstrip(), "flags"),
            download,
            notes_html(recipe.notes),
            command_html(f"stagewise show {reference}\nstagewise export {reference}"),
        )
    )
