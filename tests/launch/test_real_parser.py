"""Megatron-LM's own checks, at the oldest and the newest wheel that ship them, take our exports."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from pipeline.ingest.megatron.arguments import name_of
from pipeline.ingest.megatron.dump import dump_arguments, framework_of_dump
from pipeline.ingest.megatron.options import unpriced_values
from pipeline.ingest.megatron.unmodelled import flags, model_warnings, refused_features, unpriced_flags
from tests.launch.plans import CASES
from tests.launch.real_cases import PINS, awkward_scripts, exports, rewrites, searched_rewrites
from tests.megatron_wheels import NEWEST, OLDEST_WITH_PARSER, wheel_folder

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="Megatron's parser imports torch")

EXPORTS, REWRITES = 150, 3
"""For each version; the rewrites for each script."""


@pytest.fixture(scope="module", params=[OLDEST_WITH_PARSER, NEWEST])
def parsed(request, tmp_path_factory):
    target = f"megatron@{request.param}"
    folder, cases = tmp_path_factory.mktemp("scripts"), sorted(CASES.glob("rewrite_*.sh"))
    scripts = [*cases, *awkward_scripts(folder)]
    # Each version takes three of the five pins.
    pins = PINS[:3] if request.param == OLDEST_WITH_PARSER else (PINS[1], *PINS[3:])
    groups = {
        "exports": list(exports(target, EXPORTS)),
        "rewrites": [case for path in scripts for case in rewrites(path, target, REWRITES)],
        "searched": [
            case for path in cases for case in searched_rewrites(path, target, pins, folder / "home")
        ],
    }
    sound = groups["exports"][0]
    groups["broken"] = [
        sound | {"flags": [*sound["flags"], *more.split()]}
        for more in ("--tensor-model-parallel-size 3", "--no-such-flag", "--ckpt-format torch_dcp")
    ]
    cases = [case for group in groups.values() for case in group]
    command = [sys.executable, Path(__file__).with_name("check_megatron.py"), wheel_folder(request.param)]
    done = subprocess.run(command, input=json.dumps(cases), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    document = json.loads(done.stdout.splitlines()[-1])
    for case, result in zip(cases, document["results"], strict=True):
        case |= result
    return document | groups


@pytest.mark.parametrize("group", ["exports", "rewrites", "searched"])
def test_megatron_takes_each_and_builds_the_plans_chunks(parsed, group):
    refused = [f"{case['name']}: {case['error']}" for case in parsed[group] if "error" in case]
    assert not refused, "\n".join(refused)
    assert [case["name"] for case in parsed[group] if case["layers_per_chunk"] != case["chunks"]] == []


def test_the_check_can_fail(parsed):
    assert all("error" in case for case in parsed["broken"])


def test_every_flag_of_megatrons_is_classified(parsed):
    assert sorted({name_of(flag) for flag in parsed["flags"]} - flags().known) == []


def test_a_dump_of_the_defaults_is_current_core_with_nothing_left_out(parsed):
    args = dump_arguments(parsed["defaults"], "defaults")
    switches = [name for name in unpriced_flags(args) if args.values[name] == "True"]
    assert framework_of_dump(args) == "megatron-core"
    assert not (model_warnings(args) or refused_features(args) or switches or unpriced_values(args))
