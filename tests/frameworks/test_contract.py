"""What every framework in the registry must do. A new one is tested here without a line being added."""

import dataclasses
import re

import pytest

from pipeline.frameworks.base import Framework
from pipeline.frameworks.registry import FRAMEWORKS, TARGETS, framework_of, launchable, parse_target
from pipeline.planning.options import PlanRequest
from pipeline.search.legality import check_strategy
from pipeline.spec.errors import InputError
from pipeline.spec.runtime import Runtime
from pipeline.store.store import Store
from pipeline.workflows.export import export_plan
from pipeline.workflows.plan import run_search


@pytest.mark.parametrize("known", FRAMEWORKS, ids=lambda known: known.name)
def test_its_name_means_itself_and_its_defaults_are_real_fields(known):
    assert framework_of(known.name) is framework_of(f" {known.name.upper()} ") is known
    assert set(known.runtime) <= {field.name for field in dataclasses.fields(Runtime)}


def test_a_name_that_nothing_knows_gets_the_base():
    assert framework_of("in-house") is Framework


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_reads_back_as_it_is_printed(name):
    target = parse_target(name)
    assert parse_target(str(target).upper()) == target == launchable(target).target
    assert framework_of(target.framework) is type(launchable(target))
    with pytest.raises(InputError, match=re.escape(TARGETS[name].usage)):
        parse_target(f"{name}@nonsense")


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("model", ["llama3.2-3b", "qwen3-30b-a3b"])
def test_every_plan_that_is_found_launches_and_no_two_are_launched_alike(tmp_path, name, model):
    job = {"model": model, "device": "h100-sxm-80gb", "seq_len": 2048, "nodes": 4, "global_batch": 64}
    pins = {"tp": "1,2", "cp": 1, "pp": "1,2,4", "micro_batch": 1, "keep": 40, "alternatives": 3}
    found = run_search(Store(tmp_path), PlanRequest(target=name, **job, **pins))
    candidates = found.result.candidates
    assert candidates
    assert not [why for each in candidates for why in check_strategy(found.problem, each.strategy)]
    assert len(
        {
            (export.text, export.flags)
            for export in (export_plan("", found.problem, each) for each in candidates)
        }
    ) == len(candidates)
