"""Searches for LoRA, for packed documents and for full training are of different jobs."""

JOB = "--model llama3-8b --device h100-sxm-80gb --seq-len 4096 --nodes 1 --global-batch 32"
PINS = "--tp 2 --pp 1 --cp 1 --zero 1 --micro-batch 1 --no-overlap"


def test_trends_queries_and_compare_tell_fine_tuning_from_full_training(cli):
    for name, options in {"full": "", "lora": "--lora-rank 16", "packed": "--packed-mean-len 500"}.items():
        cli("search", *f"{JOB} {PINS} {options}".split(), "--name", name)
    trend = cli("trends", "--json").json["throughput"]
    best = cli("sql", "--named", "best_plan_per_cluster", "--json").json
    for rows in (trend, best):
        kinds = {(row["lora_rank"], row["packed_mean_len"]) for row in rows}
        assert kinds == {(None, None), (16, None), (None, 500)}
    assert [row["change"] for row in trend] == [None] * 3
    assert "lora_rank" in cli("compare", "full", "lora").out
