"""The pieces that results are shown in. Users' text is always escaped."""

from collections.abc import Sequence
from typing import Any

import gradio as gr

from pipeline.report.html.page import Html, code_html, join, table, tag
from pipeline.report.inference import Section
from pipeline.report.plots.style import Figure, to_plotly
from pipeline.spec.errors import StagewiseError
from pipeline.tracking.background import Task
from pipeline.web.site import MLFLOW_ROUTE, Site
from pipeline.workflows.tracking import hand_over, search_tasks


def sentence(text: str) -> Html:
    """Our messages put commands in backticks."""
    return join(tag("code", piece) if index % 2 else piece for index, piece in enumerate(text.split("`")))


def hint_html(text: str) -> Html:
    return tag("p", sentence(text), class_="hint")


def refusal_html(message: str) -> Html:
    return tag("p", sentence(message), class_="refusal", role="alert")


def notes_html(notes: Sequence[str]) -> Html | None:
    return tag("ul", *(tag("li", sentence(note)) for note in notes), class_="notes") if notes else None


def section_html(section: Section) -> Html:
    return tag("section", tag("h4", section.title), table(section.headers, section.rows, section.left))


def command_html(command: str) -> Html:
    return join((tag("h4", "The same from the command line"), code_html(command, "command")))


def logged_link(site: Site, kind: str, *keys: str) -> Html:
    """Hands stored results to the background process, and links to the first. The link waits for the run."""
    if site.track == "none":
        return hint_html("Stored. Logging to MLflow is off; `stagewise track` catches up.")
    tasks = [
        task
        for key in keys
        for task in (search_tasks(key, site.track) if kind == "search" else [Task(kind, key)])
    ]
    try:
        hand_over(site.store, tasks)
    except StagewiseError as error:
        return hint_html(f"Stored, but not logged. {error}")
    if not site.links_to_mlflow:
        return hint_html("Stored and logged. To see it in MLflow, run `stagewise mlflow-ui` on the server.")
    link = f"{MLFLOW_ROUTE}/{kind}/{keys[0]}"
    return tag("a", "Open this result in MLflow", href=link, target="_blank", rel="noopener", class_="run")


def hidden_plot() -> Any:
    return gr.Plot(visible=False, show_label=False, min_width=360)


def shown_plot(title: str, figure: Figure) -> Any:
    """The title goes into the figure, since Gradio's own label would cover the legend."""
    layout = figure["layout"] | {
        "title": {"text": f"<b>{title}</b>", "font": {"size": 14}, "x": 0.02, "y": 0.97},
        "margin": figure["layout"]["margin"] | {"t": 80},
        "height": 370,
    }
    return gr.update(value=to_plotly(figure | {"layout": layout}), visible=True)
