"""Real megatron-core takes the exported flags. Our launcher starts one pair of CPU ranks for it all."""

import json
import os
import random
import socket
import subprocess
import sys
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path

import pytest

from pipeline.launch.recipe import launch_recipe
from pipeline.spec.strategy import Layout, Strategy
from tests.launch.plans import problem_for, random_plan

pytestmark = pytest.mark.skipif(not find_spec("megatron"), reason="needs the megatron extra")

PLANS = {
    "uneven": Strategy(Layout(pp=2), (5, 2), (0, 0)),
    "interleaved": Strategy(Layout(pp=2, vpp=2), (1, 3, 2, 1), (0, 0)),
    "per_stage": Strategy(Layout(pp=2), (4, 3), (3, 1)),
}
RERUN = {"uneven": [], "interleaved": [], "per_stage": [0, 1, 2, 4]}


def random_exports():
    rng = random.Random(5)
    for _ in range(600):
        mtp = rng.choice([0, 0, 1, 2])
        problem, strategy = random_plan(rng, rng.choice(["megatron@0.12", "megatron", "megatron"]), mtp=mtp)
        yield (
            strategy,
            {"flags": launch_recipe(problem, strategy).flags, "layers": problem.profile.layers, "mtp": mtp},
        )


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run = {
        name: launch_recipe(problem_for(PLANS[name]), PLANS[name]).flags for name in ("uneven", "interleaved")
    }
    (folder / "plans.json").write_text(
        json.dumps({"run": run, "accept": [plan for _, plan in random_exports()]})
    )
    (folder / "launch.sh").write_text(
        launch_recipe(problem_for(PLANS["per_stage"]), PLANS["per_stage"]).launcher
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}",
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCHDYNAMO_DISABLE": "1",
    }
    command = ["bash", "launch.sh", Path(__file__).with_name("megatron_rank.py"), folder]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, (
        "\n".join(line for line in done.stderr.splitlines() if "[rank" in line) or done.stderr
    )
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


def test_megatron_accepts_every_exported_layout_and_places_each_layer_once(reports):
    for index, (strategy, plan) in enumerate(random_exports()):
        placed, chunks = reports[index % 2]["placements"][index // 2], strategy.layers_per_chunk
        expected = zip([0, *accumulate(chunks)], chunks, strict=False)
        assert [range(s, s + n) for s, n in placed] == [range(s, s + n) for s, n in expected], plan


@pytest.mark.parametrize("name", PLANS)
def test_two_ranks_give_the_gradients_of_the_unsplit_model(reports, name):
    first, second = (report[name] for report in reports)
    assert sorted([*first["errors"], *second["errors"]]) == reports[0]["parameters"]
    assert max((first["errors"] | second["errors"]).values()) < 1e-5
    assert (len(first["forwards"]), len(second["forwards"])) == PLANS[name].layers_per_stage
    forwards = first["forwards"] | second["forwards"]
    assert forwards == {str(layer): 1 + (layer in RERUN[name]) for layer in range(7)}
