"""The Python API returns what the commands print, takes what they take, and costs nothing to import."""

import inspect
import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline import InputError, StagewiseError
from tests.release.freeze import FORMAT_1, thaw
from tests.release.running import ROOT, all_commands, run
from tests.release.surface import keywords_of

COMMAND_OF = {"plan": "search", "ingest_files": "ingest", "query": "sql"}
FUNCTIONS = [name for name in pipeline.__all__ if not name.endswith("Error")]
JOB = {"global_batch": 64, "tp": [2, 4], "pp": "1,2", "vpp": 1, "cp": 1, "zero": 1, "micro_batch": 1}
JOB_LINE = "--global-batch 64 --tp 2,4 --pp 1,2 --vpp 1 --cp 1 --zero 1 --micro-batch 1"
CALLS = {
    f"search --profile dense --nodes 2 {JOB_LINE} --tokens 1T --price 2": lambda: pipeline.plan(
        profile="dense", nodes=2, tokens="1T", price=2, **JOB
    ),
    f"search --profile dense --nodes 1,2 {JOB_LINE}": lambda: pipeline.plan(
        profile="dense", nodes=(1, 2), **JOB
    ),
    f"search --script train.sh --device h100-sxm-80gb {JOB_LINE}": lambda: pipeline.plan(
        script="train.sh", device="h100-sxm-80gb", **JOB
    ),
    "simulate --profile dense --nodes 2 --global-batch 64 --tp 2 --pp 2 --layers-per-stage 17,15": lambda: (
        pipeline.simulate(
            profile="dense", nodes=2, global_batch=np.int64(64), tp=2, pp=2, layers_per_stage=[17, 15]
        )
    ),
    "show calibrated:2": lambda: pipeline.show("calibrated:2"),
    "export calibrated": lambda: pipeline.export("calibrated"),
    "export calibrated --script train.sh -o new.sh": lambda: pipeline.export(
        "calibrated", script="train.sh", output="new.sh"
    ),
    "estimate --model config.json --device h100-sxm-80gb --seq-len 256,512 --tp 1 --tag a=b": lambda: (
        pipeline.estimate(
            model=Path("config.json"), device="h100-sxm-80gb", seq_len=[256, 512], tp=1, tags={"a": "b"}
        )
    ),
    "ingest runs.csv inference.csv --cluster north": lambda: pipeline.ingest_files(
        "runs.csv", Path("inference.csv"), cluster="north"
    ),
    "compare dense slower --candidate calibrated:1 --fail-above 1000%": lambda: pipeline.compare(
        "dense", "slower", candidate="calibrated:1", fail_above="1000%"
    ),
    "sql 'SELECT * FROM searches ORDER BY ALL'": lambda: pipeline.query(
        "SELECT * FROM searches ORDER BY ALL"
    ),
    "sql --named tightest_stages --param search=tight --param top=2": lambda: pipeline.query(
        named="tightest_stages", parameters={"search": "tight", "top": 2}
    ),
    "flops --model qwen2.5-vl-7b --seq-len 4096,2500 --images 1 --step-time 1 --devices 8": lambda: (
        pipeline.flops(model="qwen2.5-vl-7b", seq_len=[4096, 2500], images=1, step_time=1, devices=8)
    ),
    "infer --model llama3-8b --tp 2 --batch 8": lambda: pipeline.infer(
        model="llama3-8b", tp=2, batch=8, pp=None
    ),
    "validate runs.csv --calibration ours": lambda: pipeline.validate("runs.csv", calibration="ours"),
    "validate --inference": lambda: pipeline.validate(inference=True),
}


def settled(document):
    """Without what is new on every run."""
    if isinstance(document, list):
        return [settled(each) for each in document]
    if isinstance(document, dict):
        new = ("search_id", "search_seconds")
        return {key: None if key in new else settled(value) for key, value in document.items()}
    return document


@pytest.mark.parametrize("line", CALLS)
def test_a_function_returns_what_its_command_prints(line, frozen_home, workplace, tmp_path, capsys):
    printed = json.loads(run(f"{line} --json --home {thaw(tmp_path / 'other')}"))
    assert printed
    assert settled(CALLS[line]()) == settled(printed)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_takes_the_options_of_its_command(name):
    command = all_commands()[COMMAND_OF.get(name, name)]
    options = {each.name for each in command.params if each.param_type_name == "option" and not each.hidden}
    # These only shape what is printed or drawn, or spell --image-size another way.
    left_out = {"as_json", "as_csv", "list_named", "detail", "verbose", "plot", "width", "height"}
    assert keywords_of(getattr(pipeline, name)) == options - left_out - ({"top"} if name == "plan" else set())
    assert any(line.startswith(command.name) for line in CALLS)


def test_home_names_the_store(tmp_path, home):
    pipeline.ingest_files(FORMAT_1 / "profile", home=str(tmp_path / "mine"))
    assert pipeline.query("SELECT name FROM profiles", home=tmp_path / "mine") == [{"name": "dense"}]
    assert pipeline.query("SELECT name FROM profiles") == []


def test_a_search_in_which_nothing_fits_is_an_answer(frozen_home):
    found = pipeline.plan(profile="dense", nodes=2, memory_limit="2GiB", **JOB)
    assert found["candidates"] == [] and found["rejections"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pipeline.plan(node=2), "Unknown option 'node'. Did you mean nodes"),
        (lambda: pipeline.plan(memory_limit=57000), "memory_limit is 57000"),
        (lambda: pipeline.plan(track="some"), "is not all, background, none or a number"),
        (lambda: pipeline.plan(profile="dense", nodes=2, tokens="many", **JOB), "not a number of tokens"),
        (lambda: pipeline.flops(model="llama3-8b"), "seq_len is required"),
        (lambda: pipeline.infer(batch=2.5), "batch is 2.5"),
        (lambda: pipeline.show("nothing"), "nothing"),
        (lambda: pipeline.query("DELETE FROM raw.searches"), "read"),
    ],
)
def test_bad_input_raises_and_stores_nothing(frozen_home, call, message):
    with pytest.raises(InputError, match=message):
        call()
    assert pipeline.query("SELECT count(*) AS n FROM searches") == [{"n": 4}]
    assert issubclass(InputError, StagewiseError)


def test_no_name_is_also_a_subpackage():
    """Importing that would replace the function."""
    assert not set(pipeline.__all__) & {module.name for module in pkgutil.iter_modules(pipeline.__path__)}
    assert all(inspect.getdoc(getattr(pipeline, name)) for name in dir(pipeline))


def test_importing_loads_no_library():
    program = (
        "import sys; before = set(sys.modules); from pipeline import *; "
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "pipeline\n"
