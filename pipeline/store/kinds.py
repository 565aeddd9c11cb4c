"""The kinds of item in a store, and their tables. Bundles and deletion work from this list alone.

To add a kind, give its table a text id that is the same in every store and a `stored_at` (and a `labelled_at`
if any column can be corrected), and list it here. A test fails while any table is missing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Kind:
    name: str
    """In the plural, as users read it."""
    table: str
    key: str
    parts: Mapping[str, str | None] = field(default_factory=dict)
    """The tables whose rows belong to one item by its key, each with the item's column that counts them."""
    goes_with: str = "false"
    """SQL: which items travel with the chosen $profiles and $searches, on their $clusters."""
    read_later: tuple[str, ...] = ()
    """Columns that reading the item's file again may fill. It may then gain its parts too."""


def among(column: str, parameter: str) -> str:
    """SQL that is true where the column is in a list of texts."""
    return f"{column} IN (SELECT unnest({parameter}::VARCHAR[]))"


PROFILES = Kind(
    "profiles",
    "profiles",
    "profile_id",
    {"block_samples": "block_samples", "profile_links": "link_samples", "kernel_samples": "kernel_samples"},
)
SEARCHES = Kind(
    "searches",
    "searches",
    "search_id",
    {"candidates": "candidates", "stages": None, "rejections": "rejections"},
)
LINK_RUNS = Kind(
    "link runs", "link_runs", "link_run_id", {"cluster_links": None}, among("cluster", "$clusters")
)
MEASURED_RUNS = Kind(
    "measured runs",
    "measured_runs",
    "run_id",
    {"run_steps": None, "run_timers": None, "run_pauses": None},
    goes_with=f"{among('search_id', '$searches')} OR {among('profile_id', '$profiles')}",
    read_later=("parameters", "log_id", "mean_step_time_s", "p95_step_time_s"),
)
TRACES = Kind(
    "traces",
    "traces",
    "trace_id",
    {"trace_steps": "steps"}
    | dict.fromkeys(("trace_classes", "trace_kernels", "trace_groups", "trace_samples", "trace_links")),
    f"{among('search_id', '$searches')} OR {among('cluster', '$clusters')}",
)
CALIBRATIONS = Kind(
    "calibrations",
    "calibrations",
    "calibration_id",
    goes_with=f"name IN (SELECT calibration FROM raw.searches WHERE {among('search_id', '$searches')})"
    f" OR {among('profile_id', '$profiles')}",
)
INFERENCES = Kind("inference estimates", "inferences", "inference_id")
INFERENCE_RUNS = Kind("inference runs", "inference_runs", "inference_run_id")
INFERENCE_CALIBRATIONS = Kind("inference calibrations", "inference_calibrations", "inference_calibration_id")
KINDS = (
    PROFILES,
    SEARCHES,
    LINK_RUNS,
    MEASURED_RUNS,
    TRACES,
    CALIBRATIONS,
    INFERENCES,
    INFERENCE_RUNS,
    INFERENCE_CALIBRATIONS,
)

CURVE_TABLES = {"block_points": "block_curves_id", "link_points": "link_curves_id"}
"""Shared by the profiles and searches that name them, and kept for as long as one does."""
CURVE_OWNERS = (PROFILES, SEARCHES)

Selection = Mapping[Kind, list[str]]
"""Items, by their ids."""


def curves_in_use(key: str) -> str:
    """SQL for the ids of the curves that some item names."""
    return " UNION ".join(f"SELECT {key} FROM raw.{owner.table}" for owner in CURVE_OWNERS)
