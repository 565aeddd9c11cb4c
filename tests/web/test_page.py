"""Each tab in headless Chromium, against the command that it says repeats its result."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from pipeline.report.terminal import duration

expect = pytest.importorskip("playwright.sync_api").expect

CONFIG = {
    "model_type": "llama", "hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8,
    "num_key_value_heads": 4, "num_hidden_layers": 6, "vocab_size": 1000, "tie_word_embeddings": False,
}  # fmt: skip


@pytest.fixture(scope="module")
def site(running, browser, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with running(home, "--track", "1") as address:
        yield address, home


@pytest.fixture
def page(site, visit):
    return visit(site[0])


def fill(page, tab, **values):
    for name, value in values.items():
        page.locator(f"#{tab}-{name} input").fill(str(value))


def choose(page, field, option):
    """By typing, since a long list draws only its first options."""
    page.locator(f"#{field} input").click()
    page.locator(f"#{field} input").fill(option)
    page.keyboard.press("End")  # The list is filtered when a key comes up.
    page.get_by_role("option", name=re.compile("^" + re.escape(option))).first.click()


def press(page, button, then, shows):
    page.get_by_role("button", name=button, exact=True).click()
    expect(page.locator(f"#{then}")).to_contain_text(shows)


def tile(page, name):
    return (
        page.locator(".tiles > div:visible", has=page.get_by_text(name, exact=True)).locator("b").inner_text()
    )


def repeated(cli, page, panel, home):
    """Runs the command that the panel shows."""
    program, *arguments = shlex.split(page.locator(f"#{panel} pre.command").text_content())
    assert program == "stagewise"
    return cli(*arguments, "--json", "--home", home).json


@pytest.mark.thorough
def test_inference_equals_the_command_line(cli, page, site):
    choose(page, "infer-model", "llama3-8b")
    choose(page, "infer-engine", "vllm")
    fill(page, "infer", batch=16, seq_len=1024, tp=2, kv_bytes=1)
    press(page, "Estimate", "infer-summary", "It fits")
    options = ("--model", "llama3-8b", "--engine", "vllm", "--batch", 16, "--seq-len", 1024, "--tp", 2)
    result = cli("infer", *options, "--kv-bytes", 1, "--json").json
    for name, key in (("Time to first token", "ttft_ms"), ("Total latency", "total_ms")):
        assert tile(page, name) == duration(result[key] / 1e3)
    assert tile(page, "Largest batch") == f"{result['max_batch']:,}"
    assert repeated(cli, page, "infer-summary", site[1])["total_ms"] == result["total_ms"]
    expect(page.locator(".js-plotly-plot")).to_have_count(3)
    expect(page.locator("#infer-tables")).to_contain_text("bound by")

    # The link starts MLflow's UI, which must know the run.
    link = page.get_by_role("link", name="Open this result in MLflow").get_attribute("href")
    opener = build_opener(ProxyHandler({}))
    with opener.open(site[0] + link.lstrip("/")) as mlflow:
        address, run_id = re.match(r"(.*)#.*runs/(\w+)", mlflow.url).groups()
    query = f"{address}api/2.0/mlflow/runs/get?run_id={run_id}"
    with opener.open(query) as answer:
        metrics = {metric["key"]: metric["value"] for metric in json.load(answer)["run"]["data"]["metrics"]}
    assert metrics["total_ms"] == pytest.approx(result["total_ms"])

    page.get_by_role("button", name="Latency targets").click()
    fill(page, "infer", devices=4, max_tpot_ms=20)
    press(page, "Rank layouts", "infer-summary", "Rank 1")
    expect(page.locator("#infer-summary h4").first).to_be_in_viewport()
    best = repeated(cli, page, "infer-summary", site[1])["ranking"][0]
    assert (best["tp"], best["batch"]) == (2, 16), "what was typed stays fixed"
    assert best["tpot_ms"] <= 20
    assert tile(page, "Throughput") == f"{best['tokens_per_s']:,.1f} tokens/s"
    label = page.locator("#infer-max_tpot_ms [data-testid=block-info]").bounding_box()
    field = page.locator("#infer-max_tpot_ms").bounding_box()
    assert label["x"] + label["width"] <= field["x"] + field["width"]

    fill(page, "infer", batch="", tp="", kv_bytes="", concurrency="max")
    press(page, "Rank layouts", "infer-summary", "vllm serve")
    served = repeated(cli, page, "infer-summary", site[1])
    assert tile(page, "Cost per million") == f"{served['cost_per_million_tokens']:,.3f}"
    assert page.locator("#infer-summary pre.flags").text_content() == served["serve_command"]
    expect(page.locator(".js-plotly-plot").first).to_contain_text("tokens/s a user")


@pytest.mark.thorough
def test_bad_input_shows_a_message_beside_the_form_and_uploads_work(cli, page, site, tmp_path):
    press(page, "Estimate", "infer-summary", "llama2-70b")
    for values, message in (
        ({"tp": 7}, "tp 7 does not divide the 64 attention heads"),
        ({"tp": 4, "batch": -1}, "at least 1, not -1"),
        ({"batch": "<b>two</b>"}, "must be a whole number, not '<b>two</b>'"),
    ):
        fill(page, "infer", **values)
        press(page, "Estimate", "infer-message", message)
        expect(page.locator("#infer-summary")).not_to_contain_text("llama2-70b")

    config = tmp_path / "config.json"
    config.write_text(json.dumps(CONFIG))
    # A path typed into the list is not taken.
    fill(page, "infer", batch=1, model=config)
    page.keyboard.press("Tab")
    press(page, "Estimate", "infer-summary", "llama2-70b")
    expect(page.locator("#infer-message")).not_to_contain_text("whole number")

    page.get_by_role("button", name="Upload your own").click()
    page.locator("#infer-model-file input[type=file]").set_input_files(config)
    expect(page.locator("#infer-model input")).to_have_value("llama-15m (uploaded)")
    press(page, "Estimate", "infer-summary", "llama-15m")
    expected = cli("infer", "--model", config, "--batch", 1, "--json").json["total_ms"]
    assert repeated(cli, page, "infer-summary", site[1])["total_ms"] == expected
    choose(page, "infer-model", "llama3-8b")
    fill(page, "infer", seq_len="8,192")
    press(page, "Estimate", "infer-summary", "llama3-8b")
    assert repeated(cli, page, "infer-summary", site[1])["seq_len"] == 8192


def test_training_plans_equal_the_command_line(cli, page, site):
    home = ("--home", site[1])
    cli(
        "estimate",
        "--model",
        "llama3-8b",
        "--device",
        "a100-sxm-80gb",
        "--seq-len",
        2048,
        "--name",
        "mine",
        *home,
    )
    page.get_by_role("tab", name="Training plans").click()
    choose(page, "plan-model", "llama3-8b")
    fill(page, "plan", seq_len=4096, nodes=1, global_batch=16)
    press(page, "Search", "plan-chosen", "Launch recipe")
    command = shlex.split(page.locator("#plan-ranking pre.command").text_content())[1:]
    first_lines = cli(*command, *home).out.partition("\n\n")[0]
    assert (
        page.locator("#plan-ranking .answer").inner_text().split()[: len(first_lines.split())]
        == first_lines.split()
    )
    candidates = repeated(cli, page, "plan-ranking", site[1])["candidates"]
    [chosen] = [each for each in candidates if each["recommended"]]
    assert tile(page, f"Predicted step, rank {chosen['rank']}") == duration(chosen["step_time_s"])
    expect(page.locator("#plan-link a")).to_have_attribute("href", f"/mlflow/search/{shown_search(page)}")

    staged = next(each for each in candidates if each["pp"] == 2)
    choose(page, "plan-candidate", f"{staged['rank']}. ")
    expect(page.locator("#plan-chosen")).to_contain_text(f"rank {staged['rank']}")
    assert tile(page, f"Predicted step, rank {staged['rank']}") == duration(staged["step_time_s"])
    expect(page.locator("#plan-stages table").first.locator("tbody tr")).to_have_count(2)
    with page.expect_download() as download:
        page.get_by_text("Download the launch recipe").click()
    reference = page.locator("#plan-chosen pre.command").text_content().split()[-1]
    saved, exported = download.value.path().read_text(), cli("export", reference, *home)
    environment = cli("export", reference, "--json", *home).json["environment"]
    assert saved.endswith(exported.out) and all(name in saved for name in environment)
    assert saved.rstrip() == page.locator("#plan-chosen pre.flags").text_content()

    choose(page, "plan-profile", "mine")
    expect(page.locator("#plan-model input")).to_have_value("the profile's")
    press(page, "Search", "plan-ranking", "llama3-8b on 8 x a100-sxm-80gb")
    assert repeated(cli, page, "plan-ranking", site[1])["seq_len"] == 2048
    page.get_by_role("button", name="Cluster, days and cost").click()
    fill(page, "plan", memory_limit="1GiB")
    press(page, "Search", "plan-ranking", "Nothing fits")
    fill(page, "plan", nodes=0)
    press(page, "Search", "plan-message", "“Nodes”")


def shown_search(page):
    return page.locator("#plan-chosen pre.command").text_content().split()[-1].partition(":")[0]


@pytest.mark.thorough
def test_on_a_slow_link_the_last_search_and_the_last_pick_win(cli, page, site):
    held = []

    def hold_next_request():
        page.route("**/queue/join*", lambda route: held.append(route), times=1)

    page.get_by_role("tab", name="Training plans").click()
    choose(page, "plan-model", "llama3-8b")
    page.get_by_role("button", name="Narrow the search").click()
    fill(page, "plan", seq_len="2,048", nodes=1, global_batch=8, tp=4, pp="1,2")
    hold_next_request()
    page.get_by_role("button", name="Search", exact=True).click()
    fill(page, "plan", nodes="1, 2")
    page.get_by_role("button", name="Search", exact=True).click()
    held.pop().continue_()
    expect(page.locator("#plan-ranking")).to_contain_text("The fastest plan for each cluster")
    expect(page.locator("#plan-link a")).to_have_attribute("href", f"/mlflow/search/{shown_search(page)}")

    def note_pick(request):
        picked.extend(re.findall(r'"[0-9a-f]{16}:(\d+)"', request.post_data or ""))

    picked = []
    page.on("request", note_pick)
    hold_next_request()
    choose(page, "plan-candidate", "1 node, 2. ")
    choose(page, "plan-candidate", "2 nodes, 3. ")
    held.pop().continue_()
    expect(page.locator("#plan-chosen a.download")).to_contain_text("rank 3")
    page.remove_listener("request", note_pick)
    assert picked[-1] == "3" and picked.count("3") == 1, "two requests for one pick would race"

    # The link answers once all that is queued has been logged.
    page.request.get(site[0] + f"mlflow/search/{shown_search(page)}", max_redirects=0, timeout=0)
    searches = cli("track", "--status", "--json", "--home", site[1]).json["searches"]
    assert all(search["logged"] for search in searches[:3])


def test_flops_equal_the_command_line(cli, page, site):
    page.get_by_role("tab", name="FLOPs and MFU").click()
    fill(page, "flops", seq_len="8,192", images=10, image_size="800x600", step_time=2.5, devices=64)
    page.get_by_label("Train the vision tower").check()
    press(page, "Count FLOPs", "flops-summary", "HFU")
    result = repeated(cli, page, "flops-summary", site[1])
    assert (result["images_per_sequence"], result["vision_tower"]) == (10, "trained")
    assert result["tokens"] == 16 * 8192
    assert (tile(page, "Total"), tile(page, "MFU")) == (
        f"{result['total_flops']:.4e}",
        f"{result['mfu']:.1%}",
    )
    fill(page, "flops", devices="")
    press(page, "Count FLOPs", "flops-message", "needs both “Measured step, s” and “Devices in that step”.")
    fill(page, "flops", image_size="large")
    press(page, "Count FLOPs", "flops-message", "is not a size in pixels")


def submit(address, request, user):
    """Sends a form as the page does, in a session of its own, and returns the server's answer as text."""
    opener, body = build_opener(ProxyHandler({})), json.dumps({**request, "session_hash": user}).encode()
    opener.open(
        Request(f"{address}gradio_api/queue/join", body, {"Content-Type": "application/json"})
    ).close()
    with opener.open(f"{address}gradio_api/queue/data?session_hash={user}") as events:
        return next(line.decode() for line in events if b"process_completed" in line)


@pytest.mark.thorough
def test_eight_users_each_get_their_own_answer_while_the_command_line_writes(cli, page, site):
    """Each repeats the browser's request with its own batch, since eight browsers are too slow."""
    fill(page, "infer", batch=101)
    with page.expect_request("**/queue/join*") as sent:
        press(page, "Estimate", "infer-summary", "batch 101 of")

    def form_with(old, new):
        return json.loads(sent.value.post_data.replace(json.dumps(old), json.dumps(new)))

    batches, home = range(101, 109), ("--home", site[1])
    with ThreadPoolExecutor(8) as users:
        asked = [
            users.submit(submit, site[0], form_with("101", str(batch)), f"u{batch}") for batch in batches
        ]
        results = [
            cli("infer", "--batch", batch, "--tag", "by=cli", "--json", *home).json for batch in batches
        ]
    for answer, result in zip(asked, results, strict=True):
        assert f"batch {result['batch']} of" in answer.result()
        assert f"<b>{duration(result['total_ms'] / 1e3)}</b>" in answer.result()
    query = (
        "SELECT count(*) AS stored FROM inferences WHERE batch BETWEEN 101 AND 108 AND model = 'llama2-70b'"
    )
    assert cli("sql", query, "--json", *home).json == [{"stored": 16}]

    # The server, and not only the browser, holds the model to the list.
    config = site[1] / "config.json"
    config.write_text(json.dumps(CONFIG))
    assert '"success":false' in submit(site[0], form_with("llama2-70b", str(config)), "path").replace(" ", "")
