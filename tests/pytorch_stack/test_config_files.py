"""--script with a torchtitan TOML or a DeepSpeed config."""

import json
import random
import re

import pytest

from pipeline.launch.config_keys import MAX_KEYS
from pipeline.spec.errors import InputError
from pipeline.workflows.script import read_script
from tests.pytorch_stack.plans import exported, simulated

LLAMA = '[model]\nname = "llama3"\nflavor = "8B"\n'
JOB = {"model": "llama3.1-8b", "nodes": 2, "seq_len": 4096, "global_batch": 64}


def saved(folder, name, text):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def same_price(first, second):
    figures = [(each.candidate.step_time_s, each.candidate.peak_memory_bytes) for each in (first, second)]
    return figures[0] == figures[1]


@pytest.mark.parametrize(
    "plan",
    [
        {},
        {"zero": 2, "dp_shard": 8, "micro_batch": 2, "recompute": "selective"},
        {"tp": 2, "cp": 2, "precision": "fp8", "recompute": "full", "offload": "parameters"},
        {"tp": 2, "recompute": "16"},
        {"zero": 0},
        {"pp": 2, "schedule": "zb-v", "layers_per_stage": "9,9,8,6", "micro_batch": 2, "compile": True},
        {"model": "deepseek-v2-lite", "ep": 4, "pp": 2, "schedule": "dualpipev", "ep_overlap": True},
    ],
    ids=str,
)
def test_an_exported_toml_reads_back_at_the_same_price(tmp_path, plan):
    stated = simulated(**JOB | plan, target="torchtitan@0.2")
    read = simulated(script=saved(tmp_path, "plan.toml", exported(stated).text))
    assert same_price(stated, read)
    assert exported(read).text.splitlines()[1:] == exported(stated).text.splitlines()[1:]
    assert not [note for note in read.notes if note.startswith("Warning")]


@pytest.mark.parametrize(
    "plan",
    [
        {"zero": 1, "overlap": False},
        {"zero": 2, "offload": "optimizer", "micro_batch": 2},
        {"offload": "parameters"},
    ],
    ids=str,
)
def test_an_exported_deepspeed_config_reads_back_at_the_same_price(tmp_path, plan):
    stated = simulated(**JOB | plan, target="deepspeed")
    read = simulated(
        script=saved(tmp_path, "ds.json", exported(stated).text), model=JOB["model"], seq_len=4096
    )
    assert same_price(stated, read)
    assert not [note for note in read.notes if note.startswith("Warning")]


def test_what_a_toml_leaves_out_has_the_defaults_of_torchtitan(tmp_path):
    text = f"{LLAMA}[training]\nseq_len = 8192\n[parallelism]\npipeline_parallel_degree = 8\n"
    read = simulated(script=saved(tmp_path, "job.toml", text + "data_parallel_replicate_degree = 2"), nodes=8)
    strategy = read.candidate.strategy
    assert strategy.layers_per_chunk == (4, 5, 4, 4, 4, 4, 4, 3)
    assert strategy.recompute_layers == (2, 2, 2, 2, 2, 2, 2, 1)
    assert (strategy.layout.dp, strategy.layout.dp_shard, read.problem.job.global_batch) == (8, 4, 64)
    assert not read.refusals


@pytest.mark.parametrize(
    ("stated", "micro_batch", "global_batch"),
    [
        ({"train_batch_size": 64}, 4, 64),
        ({"train_batch_size": 64, "gradient_accumulation_steps": 2}, 2, 64),
        ({"train_batch_size": 64, "train_micro_batch_size_per_gpu": 2}, 2, 64),
        ({"train_micro_batch_size_per_gpu": 2}, 2, 32),
    ],
)
def test_a_batch_size_that_is_left_out_follows_as_in_deepspeed(tmp_path, stated, micro_batch, global_batch):
    read = simulated(script=saved(tmp_path, "ds.json", json.dumps(stated)), **JOB | {"global_batch": None})
    assert (read.candidate.strategy.layout.micro_batch, read.problem.job.global_batch) == (
        micro_batch,
        global_batch,
    )


def test_auto_values_are_left_to_the_options(tmp_path):
    batch = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = dict.fromkeys(batch, "auto") | {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3}}
    path = saved(tmp_path, "ds.json", json.dumps(config))
    assert same_price(
        simulated(script=path, **JOB, micro_batch=2), simulated(target="deepspeed", **JOB, micro_batch=2)
    )
    for option in ("model", "nodes", "seq_len", "global_batch"):
        with pytest.raises(InputError, match=rf"Give --{option.replace('_', '-')}.*ds\.json"):
            simulated(script=path, **JOB | {option: None})


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("a.toml", f"{LLAMA}[parallelism]\ntensor_paralel_degree = 2", "parallelism.tensor_paralel_degree"),
        ("a.toml", f"{LLAMA}[training]\ndtype = 'bfloat16'", "training.dtype"),
        ("a.toml", f"{LLAMA}converters = ['quantize.grouped_mm.mx']\n[training]", "grouped_mm"),
        (
            "a.json",
            '{"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8}}',
            "zero_hpz_partition_size",
        ),
        ("a.json", '{"bf16": {"enabled": true}, "optimizer": {"type": "Lamb"}}', "Lamb"),
    ],
)
def test_what_is_not_modelled_is_warned_of(tmp_path, name, text, named):
    assert [
        note for note in read_script(saved(tmp_path, name, text)).notes if re.match(f"Warning.*{named}", note)
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", f"{LLAMA}[training]\nseq_len = '8192'", "training.seq_len is '8192'. Give a whole number"),
        (
            "a.toml",
            f"{LLAMA}[activation_checkpoint]\nmode = 'memory_budget'",
            "modelled: selective, full, none",
        ),
        ("a.toml", f"{LLAMA}[parallelism]\npipeline_parallel_degree = 64", "cannot fill 64 model parts"),
        ("a.json", '{"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}}', "'nvme'"),
        ("a.json", '{"model_type": "llama"}', "goes to --model"),
        ("a.json", json.dumps({"bf16": dict.fromkeys(range(MAX_KEYS + 1), 1)}), "more than 10,000 keys"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_with_its_key(tmp_path, name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_script(saved(tmp_path, name, text))


def test_a_file_from_windows_or_without_its_suffix_reads_the_same(tmp_path):
    text = f"# ours\n\n{LLAMA}[training]\nlocal_batch_size = 2\n"
    clean = read_script(saved(tmp_path, "a.toml", text))
    for encoding in ("utf-8-sig", "utf-16"):
        other = read_script(saved(tmp_path, "a.txt", text.replace("\n", "\r\n").encode(encoding)))
        assert (other.recipe, other.strategy) == (clean.recipe, clean.strategy)


def test_no_value_of_any_key_gives_more_than_an_input_error(tmp_path):
    plan = simulated(**JOB, target="torchtitan@0.2", pp=2, vpp=2, precision="fp8", recompute="selective")
    toml = re.sub(
        r"module_fqns.*?\n\]", "pipeline_parallel_layers_per_stage = 9", exported(plan).text, flags=re.S
    )
    config = exported(simulated(**JOB, target="deepspeed", offload="parameters")).text
    values = [
        "0",
        "-1",
        "3",
        "1.5",
        "1e30",
        "true",
        '"auto"',
        '"x"',
        '""',
        "[]",
        "[[1]]",
        "{}",
        "999999999999",
    ]
    chance, outcomes = random.Random(17), set()
    for _ in range(300):
        name, text = chance.choice([("a.toml", toml), ("a.json", config)])
        found = chance.choice(list(re.finditer(r'(?<=[=:] )("[^"]*"|\w+|\[.*\])', text)))
        path = saved(tmp_path, name, text[: found.start()] + chance.choice(values) + text[found.end() :])
        try:
            strategy = read_script(path).strategy
            assert strategy is None or sum(strategy.layers_per_chunk) == 32
            outcomes.add("read")
        except InputError as error:
            assert name in str(error)
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
