"""Predicted against measured, as one offline HTML page."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pipeline.accuracy.inference_errors import MEASURES
from pipeline.accuracy.scoring import NO_SOURCE, Validation, score_sources
from pipeline.report.accuracy import assumptions, headline, memory_table, time_table
from pipeline.report.html.page import Html, bullets, card, chart, page, side_by_side, table
from pipeline.report.inference_accuracy import compared
from pipeline.report.plots.style import GREY, Figure, axis, figure, plain, series_color
from pipeline.report.runs import describe_layout
from pipeline.spec.units import GIB

_BAND = 1.1
_CAPTION = "On the solid line the prediction is exact; the dotted lines are 10% off."


class _Point(NamedTuple):
    source: str
    measured: float
    predicted: float
    text: str


def _scatter(points: Sequence[_Point], unit: str, sources: Sequence[str]) -> Figure:
    values = [value for point in points for value in (point.measured, point.predicted)]
    ends = [min(values) / 1.3, max(values) * 1.3]
    traces = [
        {
            "x": ends,
            "y": [end * factor for end in ends],
            "mode": "lines",
            "line": {"color": GREY, "width": 1, "dash": "solid" if factor == 1 else "dot"},
            "hoverinfo": "skip",
            "showlegend": False,
        }
        for factor in (1, _BAND, 1 / _BAND)
    ]
    by_source = defaultdict(list)
    for point in points:
        by_source[point.source].append(point)
    for source, own in by_source.items():
        index = sources.index(source)
        marker = {"color": series_color(index), "size": 6, "opacity": 0.7, "symbol": index // 8}
        _, measured, predicted, texts = zip(*own, strict=True)
        hover = [plain(text) for text in texts]
        traces.append(
            {
                "x": measured,
                "y": predicted,
                "text": hover,
                "name": plain(source),
                "mode": "markers",
                "marker": marker,
            }
        )
    return figure(
        traces, axis(f"measured, {unit}", type="log"), axis(f"predicted, {unit}", type="log"), height=520
    )


def _card(title: str, points: Iterable[_Point], unit: str, sources: Sequence[str]) -> Html | None:
    drawn = list(points)
    return card(title, _CAPTION, chart(_scatter(drawn, unit, sources), unit)) if drawn else None


def validation_html(validation: Validation) -> str:
    scores, times, sizes = score_sources(validation.scored), [], []
    for one in validation.scored:
        run, prediction, measured = one.run, one.prediction, one.run.measured
        source, text = (
            run.source or NO_SOURCE,
            f"{run.origin}: {run.model or ''} {describe_layout(run.setup)}",
        )
        if prediction and measured.step_time_s:
            times.append(_Point(source, measured.step_time_s, prediction.step_time_s, text))
        if prediction and measured.peak_memory_bytes and one.memory_error is not None:
            counter_gib = prediction.counter_bytes(one.memory_kind) / GIB
            sizes.append(
                _Point(source, measured.peak_memory_bytes / GIB, counter_gib, f"{text}, {one.memory_kind}")
            )
    sources, assumed = [score.source for score in scores], assumptions(validation.scored)
    return page(
        "Predicted against measured",
        headline(validation, scores),
        side_by_side(_card("Step time", times, "s", sources), _card("Peak memory", sizes, "GiB", sources)),
        card("Errors in step time", None, table(*time_table(scores))),
        card("Errors in memory", None, table(*memory_table(scores), left=(0, 1))),
        card("Assumed for empty cells", None, bullets(assumed)) if assumed else None,
        card("Notes", None, bullets(validation.notices)) if validation.notices else None,
    )


def inference_validation_html(document: Mapping[str, Any]) -> str:
    """From the document that `validate --json` prints for inference runs."""
    runs, cards = [run for run in document["runs"] if run["error"] is not None], []
    sources = sorted({run["source"] or NO_SOURCE for run in runs})
    for measure, words in MEASURES.items():
        points = [
            _Point(run["source"] or NO_SOURCE, *compared(run, measure), f"row {run['row']}")
            for run in runs
            if run["errors"][measure] is not None
        ]
        cards.append(
            _card(words.capitalize(), points, "tokens/s" if measure == "throughput" else "ms", sources)
        )
    return page("Predicted against measured", f"{len(runs):,} inference runs.", *cards)
