"""The parts of a self-contained page. A plain `str` is always escaped; only `Html` passes as markup."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from pipeline.report.plots.style import Figure
from pipeline.spec.errors import StagewiseError

# The browser itself then refuses every request that the page might make.
_OFFLINE = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"


class Html(str):
    """Text that is already markup."""


def _markup(content: object) -> str:
    return content if isinstance(content, Html) else escape(str(content))


def join(parts: Iterable[object]) -> Html:
    return Html("".join(_markup(part) for part in parts if part is not None))


def tag(name: str, *content: object, **attributes: object) -> Html:
    """An element. `class_` gives class and `data_rank` gives data-rank; None leaves an attribute out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>{join(content)}</{name}>")


def card(title: str, caption: str | None, *content: object) -> Html:
    return tag(
        "section", tag("h2", title), tag("p", caption, class_="caption") if caption else None, *content
    )


def side_by_side(*cards: Html | None) -> Html:
    return tag("div", *cards, class_="columns")


def tiles(figures: Iterable[tuple[str, str, str]]) -> Html:
    """Headline figures, each as its name, its value and a remark."""
    made = (
        tag("div", tag("span", name), tag("b", value), tag("small", more)) for name, value, more in figures
    )
    return tag("div", *made, class_="tiles")


def bullets(sentences: Iterable[str]) -> Html:
    return tag("ul", *(tag("li", sentence) for sentence in sentences))


def code_html(text: str, kind: str) -> Html:
    """Each word is a box, since a browser would break a flag at its hyphens."""
    pieces = (tag("span", piece) if piece.strip() else piece for piece in re.split(r"(\s+)", text))
    return tag("pre", *pieces, class_=kind)


def table(
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    left: Collection[int] = (0,),
    row_attributes: Sequence[Mapping[str, object]] = (),
    id_: str | None = None,
) -> Html:
    """Columns align right, but for those whose index is in `left`. A long table scrolls."""

    def line(name: str, cells: Sequence[object], attributes: Mapping[str, object]) -> Html:
        made = (
            tag(name, "-" if cell is None else cell, class_="text" if index in left else None)
            for index, cell in enumerate(cells)
        )
        return tag("tr", *made, **attributes)

    body = (line("td", row, row_attributes[i] if row_attributes else {}) for i, row in enumerate(rows))
    whole = tag("table", tag("thead", line("th", headers, {})), tag("tbody", *body), id=id_)
    return tag("div", whole, class_="scroll")


def chart(figure: Figure, name: str) -> Html:
    """A figure, which the page's script draws once it is on show."""
    # With no '<' left, nothing in the data can close the script element or open a comment.
    data = json.dumps(figure, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return tag("div", tag("script", Html(data), type="application/json"), class_="chart", data_chart=name)


def _plotly_js() -> str:
    """Read from plotly's package without importing it, which would take longer than making the page."""
    package = find_spec("plotly")
    if package is None or package.origin is None:
        raise StagewiseError("Reports need plotly: run pip install plotly.")
    return (Path(package.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def page(title: str, subtitle: str, *content: object) -> str:
    own = files(__package__)
    head = tag(
        "head",
        Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        Html(f'<meta http-equiv="Content-Security-Policy" content="{_OFFLINE}">'),
        Html('<link rel="icon" href="data:,">'),
        tag("title", f"{title} - Stagewise"),
        tag("style", Html((own / "page.css").read_text(encoding="utf-8"))),
    )
    body = tag(
        "body",
        tag("header", tag("small", "Stagewise"), tag("h1", title), tag("p", subtitle)),
        tag("main", *content),
        tag("script", Html(_plotly_js())),
        tag("script", Html((own / "page.js").read_text(encoding="utf-8"))),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"
