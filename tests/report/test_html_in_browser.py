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
        return page

    yield open_page
    context.close()
    assert trouble == []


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
    strategies = page.locator("#ranking tbody td:nth-child(2)").all_inner_texts()
    assert strategies == [candidate["strategy"] for candidate in candidates]
    assert drawn_charts(page) == {"pareto", "memory", "timeline", "blocks", "intra-node", "inter-node"}
    front = sorted(candidate["step_time_s"] for candidate in candidates if candidate["pareto"])
    assert sorted(plotted(page, "pareto")[1]["y"]) == front

    page.locator("#ranking tbody tr").nth(3).click()
    assert page.get_by_text("Memory per stage, rank 4").is_visible()
    stacks_gib = [sum(parts) for parts in zip(*(part["y"] for part in plotted(page, "memory")), strict=True)]
    assert stacks_gib == pytest.approx(
        [stage["memory_bytes"] / 2**30 for stage in candidates[3]["stages"]], abs=1e-3
    )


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
