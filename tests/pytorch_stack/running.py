"""Runs exported plans in the real frameworks, each in a process of its own, and returns what they ran."""

import json
import subprocess
import sys

from tests.pytorch_stack.packages import environment
from tests.pytorch_stack.plans import on_two_devices
from tests.pytorch_stack.ranks import RANKS


def _run(packages, module, folder, *arguments):
    command = [sys.executable, "-m", f"tests.pytorch_stack.{module}", *map(str, arguments)]
    variables = environment(packages) | {"TRITON_CACHE_DIR": str(folder), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


def _by_rank(path):
    return [json.loads(path.with_name(f"{path.name}.{rank}.json").read_text()) for rank in range(RANKS)]


def in_torchtitan(folder, *plans):
    """For each plan's options, what each rank ran."""
    paths = [folder / f"plan{number}.toml" for number in range(len(plans))]
    for path, options in zip(paths, plans, strict=True):
        path.write_text(on_two_devices(folder, target="torchtitan@0.2", **options).text)
    _run("torchtitan-0.2", "train_torchtitan", folder, *paths)
    return list(map(_by_rank, paths))


def in_deepspeed(folder, **options):
    recipe = on_two_devices(folder, target="deepspeed", **options)
    config = json.loads(recipe.text)
    if "offload_optimizer" in config["zero_optimization"]:
        config["zero_force_ds_cpu_optimizer"] = False  # Its own Adam takes minutes to compile.
    (folder / "ds_config.json").write_text(json.dumps(config))
    words = ["--deepspeed", "ds_config.json", "--max_length", 32, *recipe.flags]
    _run("deepspeed", "train_deepspeed", folder, "config.json", folder / "ran", *words)
    return _by_rank(folder / "ran")


def loaded_recipes(folder, texts):
    paths = [folder / f"plan{number}.py" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    return list(map(json.loads, _run("torchtitan-0.4", "load_recipes", folder, *paths).splitlines()))
