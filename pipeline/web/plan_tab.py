"""The tab of `stagewise search`, `show` and `export`."""

from collections.abc import Sequence
from typing import Any

import gradio as gr

from pipeline.planning.options import PlanRequest
from pipeline.report.command_line import command_line
from pipeline.report.html.page import Html, join
from pipeline.report.inference import Section
from pipeline.report.plan import stage_tables
from pipeline.report.plan_sweep import sweep_rows
from pipeline.report.plots.search import memory_figure, pareto_figure
from pipeline.report.plots.timeline import extent, timeline_figure
from pipeline.spec.errors import StagewiseError
from pipeline.spec.result import Search
from pipeline.store.searches import load_candidate
from pipeline.web.form import FORM_WIDTH, NOT_GIVEN, PRIVATE, Form, Options, Updates
from pipeline.web.plan_fields import MORE_DEVICES, START, further_fields, main_fields, stored_choices
from pipeline.web.plan_results import candidate_html, picks, ranking_html, sweep_html
from pipeline.web.results import (
    command_html,
    hidden_plot,
    hint_html,
    logged_link,
    refusal_html,
    section_html,
    shown_plot,
)
from pipeline.web.site import Site
from pipeline.workflows.plan import plan_sizes, run_search

_STAGE_TITLES = ("Milliseconds per micro-batch; the last two columns are per step", "Memory in GiB")


class PlanTab:
    def __init__(self, site: Site, tab: Any) -> None:
        self.site, self.form = site, Form(site, "plan")
        with gr.Row():
            with gr.Column(scale=0, min_width=FORM_WIDTH):
                main_fields(self.form)
                button = gr.Button("Search", variant="primary")
                message = gr.HTML(elem_id="plan-message")
                further_fields(self.form)
                self.form.upload_fields()
                self.pareto = hidden_plot()
            with gr.Column():
                self.ranking = gr.HTML(
                    hint_html("Describe the job, then press Search."), elem_id="plan-ranking"
                )
                self.link = gr.HTML(elem_id="plan-link")
                self.picked = gr.Dropdown(
                    label="Pick a candidate (type to filter)",
                    visible=False,
                    interactive=True,
                    elem_id="plan-candidate",
                )
                self.chosen = gr.HTML(elem_id="plan-chosen")
        with gr.Row():
            self.memory, self.timeline = hidden_plot(), hidden_plot()
        self.stages = gr.HTML(elem_id="plan-stages", elem_classes="tables")
        self._connect(tab, button, message)

    def _connect(self, tab: Any, button: Any, message: Any) -> None:
        blank = {self.ranking: "", self.link: "", self.picked: gr.update(visible=False)}
        self.form.on_click(button, self._search, message, blank | self._no_candidate())
        # Not `input`, which fires twice for one pick: the two requests race, and an old pick can land last.
        self.picked.change(self._show, self.picked, list(self._no_candidate()), **PRIVATE)
        fields = self.form.fields
        listed = [fields[name] for name in ("profile", "cluster", "calibration")]
        tab.select(self._list_stored, None, listed, **PRIVATE)
        described = [fields[name] for name in START]
        fields["profile"].change(_use_profile, [fields["profile"], *described], described, **PRIVATE)

    def _no_candidate(self) -> Updates:
        hidden = {output: gr.update(visible=False) for output in (self.pareto, self.memory, self.timeline)}
        return {self.chosen: "", self.stages: "", **hidden}

    def _search(self, options: Options) -> Updates:
        if more := options.pop(MORE_DEVICES, None):
            options["device"] = ",".join(dict.fromkeys(filter(None, (options.get("device"), *more))))
        request = PlanRequest(**options)
        searches, ranking = self._sweep(request) if request.is_sweep else self._one_size(request)
        updates = {
            self.ranking: join((ranking, command_html(command_line("search", options)))),
            self.link: logged_link(self.site, "search", *(each.search_id for each in searches)),
        }
        if not (choices := picks(searches)):
            return updates
        first = choices[0][1]
        return updates | {
            self.picked: gr.update(choices=choices, value=first, visible=True),
            **self._show(first),
        }

    def _one_size(self, request: PlanRequest) -> tuple[Sequence[Search], Html]:
        found = run_search(self.site.store, request)
        return [found], ranking_html(found, self.form)

    def _sweep(self, request: PlanRequest) -> tuple[Sequence[Search], Html]:
        """The search of the cheapest cluster comes first, if the sweep names one."""
        outcomes = plan_sizes(self.site.store, request)
        cheapest = {row["search_id"] for row in sweep_rows(outcomes) if row["cheapest"]}
        searches = [found for found in outcomes.values() if not isinstance(found, str)]
        searches.sort(key=lambda found: found.search_id not in cheapest)
        return searches, sweep_html(outcomes, self.form)

    def _show(self, reference: str) -> Updates:
        try:
            search, plan = load_candidate(self.site.store, reference, rejections=False)
            chosen = candidate_html(search, plan, self.form)
        except StagewiseError as error:
            return {**self._no_candidate(), self.chosen: refusal_html(self.form.reword(str(error)))}
        problem, limit_bytes = search.problem, search.problem.job.memory_limit_bytes
        tables = zip(_STAGE_TITLES, stage_tables(plan), strict=True)
        drawn = extent(problem, plan)
        schedule = (
            f"Schedule, with {drawn.micro_batches} of the step's {drawn.of_micro_batches:,} micro-batches"
        )
        return {
            self.chosen: chosen,
            self.pareto: shown_plot(
                "Time against memory", pareto_figure(search.result.candidates, limit_bytes)
            ),
            self.memory: shown_plot("Memory per stage", memory_figure(plan, limit_bytes)),
            self.timeline: shown_plot(schedule, timeline_figure(problem, plan)),
            self.stages: join(section_html(Section(title, *table, ())) for title, table in tables),
        }

    def _list_stored(self) -> Updates:
        stored = stored_choices(self.site.store)
        return {self.form.fields[name]: gr.update(choices=choices) for name, choices in stored.items()}


def _use_profile(profile: str, *described: str) -> list[str]:
    """A profile brings its own model, device and length. Without one, an empty field starts afresh."""
    if profile:
        return [NOT_GIVEN] * len(START)
    return [value or start for value, start in zip(described, START.values(), strict=True)]
