"""Corrections to the default constants, fitted to one team's measured runs."""

from dataclasses import dataclass
from typing import NamedTuple

from pipeline.spec.run import StoredRun


class Corrections(NamedTuple):
    """The defaults change nothing."""

    compute: float = 1.0
    """Multiplies the time of every block."""
    send: float = 1.0
    """Multiplies the time of sends between stages."""
    sync: float = 1.0
    """Multiplies the time of gradient and parameter traffic."""
    block_overhead_s: float = 0.0
    """Added to each block's forward plus backward pass."""
    step_overhead_s: float = 0.0
    """Added to each step."""
    activations: float = 1.0
    """Multiplies saved activations and workspace."""
    attention: float = 1.0
    """Multiplies the time of the attention kernel, on top of `compute`."""


@dataclass(frozen=True)
class Calibration:
    name: str
    corrections: Corrections
    runs: int
    """How many timed runs it was fitted to."""
    error_before: float
    """The median relative error of the default constants on those runs."""
    leave_one_out_error: float | None
    """The same for the fit, with each run predicted from the others. None for a single run."""
    created_at: str
    """ISO 8601, in UTC."""
    profile_id: str | None = None
    """The profile that the runs were priced from; None where they were estimated."""
    devices: tuple[str, ...] = ()
    clusters: tuple[str, ...] = ()
    frameworks: tuple[str, ...] = ()
    framework_versions: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()
    """What it corrects: for each framework of its runs, `Constants.fingerprint`. Empty in format 1."""
    fitted_runs: tuple[StoredRun, ...] = ()
    """Kept so that it can be fitted again over other constants. Empty in format 1."""
    refitted: bool = False
    """These corrections were fitted just now, for a job whose constants are not the stored ones."""
