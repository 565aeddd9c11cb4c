"""A search's answer in the terminal's words, with which the report and the web page both open."""

from collections.abc import Callable

from pipeline.report.html.page import Html, join, tag
from pipeline.report.plan_screen import answer_lines, assumed_words
from pipeline.spec.result import Search


def answer_html(search: Search, reword: Callable[[str], str] = str) -> Html:
    """Warnings come before the answer, since they say how far to trust it."""
    chosen, (first, *rest) = search.result.recommended, map(reword, answer_lines(search))
    warnings = (reword(note) for note in search.result.notes if note.startswith("Warning"))
    lines = (tag("b", first), *(tag("div", line) for line in rest))
    basis = f"Recommended: rank {chosen.rank}. " if chosen else ""
    return join(
        (
            *(tag("p", warning, class_="too-large") for warning in warnings),
            tag(
                "div",
                *lines,
                tag("small", basis + reword(assumed_words(search))),
                class_="answer fits" if chosen else "answer too-large",
            ),
        )
    )
