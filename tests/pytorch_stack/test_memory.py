"""Memory for torchtitan against torch's own tracker. The experiment of this name wrote the figures."""

import json
from pathlib import Path

import pytest

from tests.pytorch_stack.plans import simulated

TRACKED = json.loads(Path(__file__).with_name("tracked_memory.json").read_text())


@pytest.mark.parametrize("plan", TRACKED["plans"], ids=lambda plan: str(plan["options"]))
def test_the_peak_is_within_5_percent_of_the_tracker(plan):
    predicted = simulated(**TRACKED["job"] | plan["options"]).candidate.peak_memory_bytes
    assert predicted == pytest.approx(plan["peak_bytes"]["total"], rel=0.05)
