"""An inference estimate as an MLflow run."""

import json
from collections.abc import Mapping
from typing import Any

from pipeline.store.inference import StoredInference
from pipeline.tracking.records import RunRecord

_PARAMS = (
    *(
        "mode",
        "dtype",
        "batch",
        "seq_len",
        "generate_len",
        "tp",
        "pp",
        "dp",
        "sp",
        "zero",
        "devices",
        "kv_cache",
    ),
    *("bytes_per_param", "norm_bytes", "kv_bytes", "price", "command"),
    *("batching", "concurrency", "ep", "attention_dp", "weight_dtype", "kv_dtype", "max_batched_tokens"),
)
_METRICS = (
    *("ttft_ms", "tpot_ms", "total_ms", "step_time_s", "mfu", "tokens_per_s", "tokens_per_device_s"),
    *(
        "cost_per_1k_tokens",
        "fits",
        "peak_memory_bytes",
        "weight_bytes",
        "kv_cache_bytes",
        "activation_bytes",
    ),
    *(
        "max_batch",
        "max_tokens",
        "cost_per_million_tokens",
        "tokens_per_user_s",
        "steady_ttft_ms",
        "queue_ms",
    ),
)
_TAGS = ("model", "device", "engine", "calibration")


def _run_name(result: Mapping[str, Any]) -> str:
    if result.get("batching") == "continuous":
        return "serving tp{tp} pp{pp} ep{ep} adp{attention_dp} dp{dp} concurrency{concurrency}".format_map(
            result
        )
    return "{mode} tp{tp} pp{pp} dp{dp} batch{batch}".format_map(result)


def inference_record(stored: StoredInference) -> RunRecord:
    result = {key: value for key, value in stored.result.items() if value is not None}
    return RunRecord(
        kind="inference",
        key=stored.inference_id,
        model=result["model"],
        name=_run_name(result),
        started_at=stored.stored_at,
        params={key: result[key] for key in _PARAMS if key in result},
        metrics={key: float(result[key]) for key in _METRICS if key in result},
        tags={
            **{f"tag.{key}": value for key, value in stored.tags.items()},
            **{key: result[key] for key in _TAGS if key in result},
        },
        artifacts={"result.json": lambda: json.dumps(stored.result, indent=1)}
        | ({"serve.sh": lambda: result["serve_command"] + "\n"} if "serve_command" in result else {}),
        author=stored.author,
    )
