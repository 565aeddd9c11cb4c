"""What the training tab shows of a search, and of the candidate that is picked."""

from collections.abc import Sequence
from urllib.parse import quote

from pipeline.launch.recipe import launch_recipe
from pipeline.report.html.answer import answer_html
from pipeline.report.html.page import Html, code_html, join, table, tag, tiles
from pipeline.report.ingest import counted
from pipeline.report.plan import fit_verdict
from pipeline.report.plan_screen import answer_lines, plan_rows, telling_notes
from pipeline.report.plan_sweep import Outcomes, sweep_notes, sweep_table, sweep_verdict
from pipeline.report.plan_words import plan_words, run_words
from pipeline.report.terminal import duration, gib, short_id
from pipeline.search.recommend import best_of_families
from pipeline.spec.result import Candidate, Search
from pipeline.web.form import Form
from pipeline.web.results import command_html, notes_html

_SHOWN = 8


def picks(searches: Sequence[Search]) -> list[tuple[str, str]]:
    """Each candidate as the list shows it, and as SEARCH:RANK. A search's recommended plan comes first."""
    devices = {search.problem.profile.device for search in searches}
    listed = []
    for search in searches:
        cluster = counted(search.problem.job.nodes, "node") + f" of {search.problem.profile.device}" * (
            len(devices) > 1
        )
        chosen = search.result.recommended
        for plan in sorted(search.result.candidates, key=lambda plan: not chosen or plan.rank != chosen.rank):
            mark = " (recommended)" * bool(chosen and plan.rank == chosen.rank)
            text = f"{cluster}, " * (len(searches) > 1) + f"{plan.rank}. {plan_words(plan.strategy)}{mark}"
            listed.append((text, f"{search.search_id}:{plan.rank}"))
    return listed


def ranking_html(search: Search, form: Form) -> Html:
    candidates, chosen = search.result.candidates, search.result.recommended
    shown = best_of_families(candidates, _SHOWN) if chosen else []
    rows = plan_rows(shown, chosen) if chosen else []
    styles = [{"class_": "recommended" if chosen and plan.rank == chosen.rank else None} for plan in shown]
    headers = ("rank", "layout", "with", "tokens/s", "GiB", "")
    title = tag("h4", f"The best of each family, among {len(candidates):,} candidates")
    return join(
        (
            answer_html(search, form.reword),
            join((title, table(headers, rows, (1, 2, 5), styles))) if shown else None,
            _folded([note for note in search.result.notes if note not in answer_lines(search)], form),
        )
    )


def sweep_html(outcomes: Outcomes, form: Form) -> Html:
    first, *rest = sweep_verdict(outcomes).splitlines()
    info = next(found for found in outcomes.values() if not isinstance(found, str)).problem.profile
    basis = "Estimated, not measured." if info.source == "estimated" else f"Predicted from {info.name}."
    notes, (headers, rows) = sweep_notes(outcomes), sweep_table(outcomes)
    left = [index for index, name in enumerate(headers) if name in ("device", "fastest plan", "deadline")]
    return join(
        (
            *(
                tag("p", form.reword(note), class_="too-large")
                for note in notes
                if note.startswith("Warning")
            ),
            tag(
                "div",
                tag("b", first),
                *(tag("div", line) for line in rest),
                tag("small", basis),
                class_="answer fits",
            ),
            tag("h4", "The fastest plan for each cluster"),
            table(headers, rows, left),
            _folded(notes, form),
        )
    )


def _folded(notes: Sequence[str], form: Form) -> Html | None:
    """Advice stays in view. Notes that change nothing take a click."""
    advice = telling_notes(note for note in notes if not note.startswith("Warning"))
    routine = [note for note in notes if note not in advice and not note.startswith("Warning")]
    folded = tag("details", tag("summary", counted(len(routine), "more note")), form.notes(routine))
    return join((form.notes(advice), folded if routine else None))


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
    own_name = f"plan-{short_id(search.search_id)}-{plan.rank}.{'sh' if recipe.is_script else 'txt'}"
    # The file is inside the link, so it cannot be another plan's than the one shown.
    download = tag(
        "a",
        f"Download the launch recipe of rank {plan.rank}",
        href=f"data:text/plain;charset=utf-8,{quote(recipe.text)}",
        download=recipe.config.name if recipe.config else own_name,
        class_="download",
    )
    return join(
        (
            tag("p", form.reword(fit_verdict(problem, plan)), class_="hint"),
            tiles(figures),
            tag("p", run_words(search, plan)) if search.budget else None,
            tag("h4", f"Launch recipe for {problem.job.target}"),
            code_html(recipe.text.rstrip(), "flags"),
            download,
            notes_html(recipe.notes),
            command_html(f"stagewise show {reference}\nstagewise export {reference}"),
        )
    )
