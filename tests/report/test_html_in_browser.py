"""The reports, opened from disk in headless Chromium with no network."""

from dataclasses import replace

import pytest

from pipeline.store.store import Store
from tests.history.values import JOB_OPTIONS, labelled, make_profile, slow_block, store_profile

NAMES = (
    "</script><script>window.ran = 1</script><!--",
    '<a href="x">link</a> <img src=x onerror="window.ran = 1"> &amp; %{x}',
    "'; drop table profiles; -- =1+1",
)


@pytest.fixture
def opened(browser, cli, tmp_path):
    """Runs a command that writes a page and opens that. The page may neither fail nor fetch anything."""
    context, trouble = browser.new_context(offline=True), []
    context.set_default_timeout(120_000)

    def open_page(*arguments):
        path, page = tmp_path / "a page.html", context.new_page()
        cli(*arguments, "-o", path)
        page.on("pageerror", trouble.append)
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("request", lambda request: request.url != path.as_uri() and trouble.append(request.url))
        page.goto(path.as_uri())
        wait_for_charts(page)
        return page

    yield open_page
    context.close()
    assert trouble == []


def wait_for_charts(page):
    """Plotly draws in several turns of the browser's event loop, which under load are far apart."""
    page.locator(".chart:not(.ready):visible").first.wait_for(state="detached")


def drawn_charts(page):
    return set(
        page.locator(".chart:visible:has(.trace)").evaluate_all("all => all.map(c => c.dataset.chart)")
    )


def plotted(page, chart):
    return page.locator(f"[data-chart={chart}]:visible").evaluate("chart => chart.data")


def test_a_search_report_shows_every_candidate_and_every_chart(cli, home, opened):
    store_profile(Store(home), make_profile())
    candidates = cli("search", "--profile", "old", *JOB_OPTIONS, "--pp", "2,4", "--json").json["candidates"]
    page = opened("report")
    [chosen] = [candidate for candidate in candidates if candidate["recommended"]]
    assert page.locator("tr.chosen td").first.inner_text() == str(chosen["rank"])
    assert page.locator("main > :first-child b").inner_text().startswith("Launch ")
    strategies = page.locator("#ranking tbody td:nth-child(2)").all_inner_texts()
    assert strategies == [candidate["strategy"] for candidate in candidates]
    assert drawn_charts(page) == {
        "terms",
        "pareto",
        "memory",
        "timeline",
        "blocks",
        "intra-node",
        "inter-node",
    }
    front = sorted(candidate["step_time_s"] for candidate in candidates if candidate["pareto"])
    assert sorted(plotted(page, "pareto")[1]["y"]) == front

    page.locator("#ranking tbody tr").nth(3).click()
    wait_for_charts(page)
    assert page.get_by_text("Memory per stage, rank 4").is_visible()
    stacks_gib = [sum(parts) for parts in zip(*(part["y"] for part in plotted(page, "memory")), strict=True)]
    assert stacks_gib == pytest.approx(
        [stage["memory_bytes"] / 2**30 for stage in candidates[3]["stages"]], abs=1e-3
    )


@pytest.mark.thorough
def test_a_report_sets_a_far_rank_beside_the_best_and_scrolls_to_it(cli, home, opened):
    store_profile(Store(home), make_profile())
    cli("search", "--profile", "old", *JOB_OPTIONS, "--pp", "2,4")
    best, chosen = (cli("show", f"last:{rank}", "--json").json for rank in (1, 30))
    page = opened("report", "last:30")
    row, box = (page.locator(each).bounding_box() for each in ("tr.chosen", ".scroll:has(#ranking)"))
    assert box["y"] + 30 < row["y"] < box["y"] + box["height"] - row["height"]

    rows = [line.split("\t") for line in page.locator(".terms:visible tbody tr").all_inner_texts()]
    gaps_s = {name.replace(" ", "_"): float(gap) for name, _, _, gap, _ in rows}
    assert gaps_s.pop("step") == pytest.approx(chosen["step_time_s"] - best["step_time_s"], abs=1e-3)
    for term, time_s in chosen["terms_s"].items():
        assert gaps_s.get(term, 0) == pytest.approx(time_s - best["terms_s"][term], abs=1e-3)

    axes = page.locator("[data-chart=timeline]:visible").evaluate_all(
        "all => all.map(({_fullLayout: {xaxis}}) => [xaxis.range, xaxis._length])"
    )
    assert len(axes) == 2 and axes[0] == axes[1]

    labels = page.locator(".chart:visible").evaluate_all(
        """all => all.flatMap(chart => ["x", "y"].filter(a => chart.layout[a + "axis"].type == "log").map(
            a => [...chart.querySelectorAll(`.${a}tick text`)].map(
                tick => [tick.textContent, 10 ** tick.__data__.x])))"""
    )
    assert len(labels) >= 4 and all(labels)
    for text, value in (tick for ticks in labels for tick in ticks):
        assert float(text.replace(",", "")) == pytest.approx(value)


@pytest.mark.thorough
def test_a_comparison_of_different_jobs_says_what_it_is_of_and_leads_with_time_per_token(cli, opened):
    job = ("--model", "llama3-8b", "--device", "h100-sxm-80gb", "--seq-len", 2048, "--nodes", 1, "--pp", 2)
    for batch in (8, 32):
        cli("search", *job, "--tp", 2, "--global-batch", batch, "--name", f"batch{batch}")
    page = opened("report", "batch8", "batch32")
    assert page.locator("h1").inner_text().startswith("llama3-8b on h100-sxm-80gb: batch8")
    assert "Both sides are estimates" in page.locator("header").inner_text()
    assert page.locator(".tiles span").first.inner_text() == "Device time per token"
    chart = page.locator("[data-chart=waterfall]")
    right = chart.bounding_box()["x"] + chart.bounding_box()["width"]
    figures = chart.locator(".annotation-text").all()
    assert len(figures) == len(plotted(page, "waterfall")[0]["x"])
    for figure in figures:
        assert figure.text_content().endswith((" s", " ms"))
        assert figure.bounding_box()["x"] + figure.bounding_box()["width"] <= right


def hostile_profile():
    profile = make_profile(NAMES[0], model=NAMES[1], cluster=NAMES[2], notes=NAMES, tags={NAMES[0]: NAMES[1]})
    names = dict(zip(("embedding", "head", "layer"), NAMES, strict=True))
    samples = tuple(sample._replace(block=names[sample.block]) for sample in profile.samples)
    blocks = tuple(replace(block, name=names[block.name]) for block in profile.info.blocks)
    return labelled(replace(profile, samples=samples), blocks=blocks)


def assert_only_text(page, label_class):
    assert page.evaluate("window.ran") is None
    assert page.locator("img, main a[href], svg a").count() == 0
    assert all(name in page.locator("body").inner_text() for name in NAMES)
    assert any(NAMES[1] in label for label in page.locator(label_class).all_text_contents())


def test_names_stay_text_in_every_report(cli, home, opened):
    old = hostile_profile()
    store_profile(Store(home), old)
    store_profile(Store(home), slow_block(old, NAMES[1], "backward_us", 3), name=NAMES[2])
    cli("search", "--profile", NAMES[0], *JOB_OPTIONS, "--pp", 2, "--name", NAMES[1])
    assert_only_text(opened("report", NAMES[1]), ".legendtext")
    assert_only_text(opened("trends"), ".legendtext")

    page = opened("report", NAMES[0], NAMES[2], "--candidate", "last")
    assert_only_text(page, "[data-chart=waterfall] .ytick")
    assert drawn_charts(page) >= {"waterfall", "ratios", "memory", "timeline", "blocks"}
    total_s = cli("compare", NAMES[0], NAMES[2], "--candidate", "last", "--json").json["total_change_s"]
    before_s, change_s, after_s = plotted(page, "waterfall")[0]["x"]
    assert change_s == pytest.approx(total_s) == after_s - before_s
