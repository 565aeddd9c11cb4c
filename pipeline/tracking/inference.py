"""An inference estimate as an MLflow run."""

import json

from pipeline.store.inference import StoredInference, list_inferences
from pipeline.store.store import Store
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
    *("max_batch", "max_tokens"),
)
_TAGS = ("model", "device", "engine", "calibration")


def inference_record(stored: StoredInference) -> RunRecord:
    result = {key: value for key, value in stored.result.items() if value is not None}
    return RunRecord(
        kind="inference",
        key=stored.inference_id,
        model=result["model"],
        name="{mode} tp{tp} pp{pp} dp{dp} batch{batch}".format_map(result),
        started_at=stored.stored_at,
        params={key: result[key] for key in _PARAMS if key in result},
        metrics={key: float(result[key]) for key in _METRICS if key in result},
        tags={
            **{f"tag.{key}": value for key, value in stored.tags.items()},
            **{key: result[key] for key in _TAGS if key in result},
        },
        artifacts={"result.json": lambda: json.dumps(stored.result, indent=1)},
        author=stored.author,
    )


def stored_records(store: Store) -> list[RunRecord]:
    return [inference_record(stored) for stored in list_inferences(store)]
