"""Every command that prints JSON, in each form that has keys of its own. It starts from the frozen store."""

import json
import shutil
from pathlib import Path

from tests.ingest.files import tinker_folder
from tests.release.freeze import thaw
from tests.release.running import INPUTS, run

_NARROW = "--global-batch 64 --tp 2,4 --pp 1,2 --vpp 1 --cp 1 --zero 1 --micro-batch 1"
_TINKER = "tinker --profiled_data_path tinker --global_batch_size 32 --num_nodes 1"
TOUR = {
    "profiles": "profiles",
    "searches": "searches",
    "curves": "curves dense --block layer",
    "curves --links": "curves dense --links",
    "models": "models",
    "models MODEL": "models deepseek-v3",
    "devices": "devices",
    "devices DEVICE": "devices h100-sxm-80gb",
    "show": "show calibrated:2",
    "export": "export calibrated",
    "trends": "trends --model llama3-8b",
    "compare": "compare dense slower --candidate calibrated:1 --fail-above 1000%",
    "compare SEARCHES": "compare calibrated tight",
    "report": "report calibrated",
    "sql --list": "sql --list",
    "sql": "sql 'SELECT 1 AS one'",
    "validate": "validate runs.csv",
    "validate --inference": "validate inference.csv",
    "validate SERVING": "validate serving.csv",
    "calibrate": "calibrate runs.csv --name again",
    "calibrate --inference": "calibrate inference.csv --name served",
    "calibrate SERVING": "calibrate serving.csv --name batched",
    "flops": "flops --model qwen2.5-vl-7b --seq-len 4096 --images 1 --step-time 1 --devices 8"
    " --device h100-sxm-80gb",
    "infer": "infer",
    "infer --devices": "infer --model llama3-8b --devices 2 --max-tpot-ms 100",
    "infer --concurrency": "infer --model gpt-oss-20b --devices 2 --concurrency 8 --max-tpot-ms 100",
    "infer --mode training": "infer --model llama3-8b --mode training",
    "search": f"search --profile dense --nodes 2 {_NARROW} --tokens 1T --price 2",
    "search --script": f"search --script train.sh --device h100-sxm-80gb {_NARROW}",
    "search --nodes N,N": f"search --profile dense --nodes 1,2 {_NARROW}",
    "simulate": "simulate --profile dense --nodes 2 --global-batch 64 --tp 2 --pp 2",
    "rerun": "rerun experts",
    "estimate": "estimate --model config.json --device h100-sxm-80gb --seq-len 256 --name small",
    "ingest": "ingest tinker runs.csv inference.csv",
    "tinker --mode search": f"{_TINKER} --mode search",
    "tinker --mode simulate": f"{_TINKER} --mode simulate --simu_tp 2 --simu_pp 1 --simu_sp 1",
    "profile": "profile --trace-only --model config.json --seq-len 64 --tp 1",
    "profile --write-worker": "profile --model config.json --seq-len 64 --write-worker worker.py",
    "track": "track vision",
    "label": "label search tight --tag status=launched",
    "snapshot": "snapshot",
    "bundle export": "bundle export all.zip",
    "bundle import": "bundle import all.zip",
    "delete": "delete search tight --yes",
    "demo": "demo",
}


def take_tour(home):
    """The documents, by the tour's labels. It writes into the working folder; STAGEWISE_HOME names `home`."""
    thaw(home)
    shutil.copytree(INPUTS, Path.cwd(), dirs_exist_ok=True)
    tinker_folder(Path("tinker"), layers=8, shardings=((2, 1), (4, 1)))
    return {label: json.loads(run(f"{line} --json")) for label, line in TOUR.items()}
