"""Plans for the PyTorch stack, from options to their price and their export."""

import json
import tempfile
from pathlib import Path

from pipeline.launch.recipe import launch_recipe
from pipeline.planning.options import PlanRequest
from pipeline.store.store import Store
from pipeline.workflows.simulate import run_simulate

DEBUG_MODEL = {
    "model_type": "llama", "num_hidden_layers": 6, "hidden_size": 256, "intermediate_size": 768,
    "num_attention_heads": 16, "num_key_value_heads": 16, "vocab_size": 2048, "tie_word_embeddings": False,
}  # fmt: skip
"""torchtitan's smallest Llama, as a config.json."""


def simulated(**options):
    with tempfile.TemporaryDirectory() as home:
        return run_simulate(Store(Path(home)), PlanRequest(**{"device": "h100-sxm-80gb"} | options))


def exported(simulation):
    return launch_recipe(simulation.problem, simulation.candidate.strategy)


def on_two_devices(folder, **options):
    """The export of a plan for the debug model, whose config.json is left in the folder."""
    (folder / "config.json").write_text(json.dumps(DEBUG_MODEL))
    job = {"model": str(folder / "config.json"), "nodes": 1, "devices_per_node": 2, "seq_len": 32}
    return exported(simulated(**job, global_batch=4, **options))
