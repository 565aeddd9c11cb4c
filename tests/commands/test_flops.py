import csv

import pytest

KIMI = ("flops", "--model", "kimi-k2.5", "--json")
LLAMA = ("flops", "--model", "llama3-8b", "--json")
CALCULATOR_FLAGS = ("batch_size", "image_num", "width", "height", "text_seq_length", "n_npu", "latency")


def test_every_case_of_mindspeeds_calculator_is_matched_with_its_own_flags(cli, data):
    rows = list(csv.DictReader((data / "catalog" / "kimi-k2.5-flops.csv").read_text().splitlines()))
    cases = [row for row in rows if not row["error"]]
    assert len(cases) == 13
    for row in cases:
        flags = [word for flag in CALCULATOR_FLAGS for word in (f"--{flag}", row[flag])]
        if row["image_max_pixels"] != "262144":
            flags += ["--image-max-pixels", row["image_max_pixels"]]
        command = ("flops", "--hf_ckpt_path", data / "hf-configs" / "Kimi-K2.5", *flags, "--json")
        frozen, trained = cli(*command).json, cli(*command, "--train-vision").json
        assert frozen["patches_per_image"] == int(row["patches"])
        assert frozen["tokens_per_image"] == int(row["llm_tokens_per_image"])
        assert frozen["text_decoder_flops"] == trained["text_decoder_flops"] == int(row["text_decoder_flops"])
        assert frozen["flops_per_device_s"] == float(row["average_flops"])
        for key in ("image_encoder_flops", "total_flops"):
            assert (frozen[key], trained[key]) == (int(row[key]), int(row[f"{key}_trained_vit"]))


def test_an_image_whose_side_rounds_to_nothing_is_cut_like_any_thin_one(cli):
    for size in ("300000x1", "1x300000"):
        assert cli(*KIMI, "--seq-len", 1024, "--image-size", size).json["patches_per_image"] == 720


def test_the_tower_is_frozen_by_default_and_the_output_says_so(cli):
    command = ("flops", "--model", "kimi-k2.5", "--seq-len", 1024, "--images", 1)
    assert "tower frozen" in cli(*command).out
    assert "tower trained" in cli(*command, "--train-vision").out
    assert "left out" in cli(*command[:-2]).err


def test_image_tokens_beyond_the_shortest_sequence_get_a_warning(cli):
    assert "Warning" not in cli(*KIMI, "--seq-len", 722, "--images", 2).err
    assert "Warning: the images take 722 tokens" in cli(*KIMI, "--seq-len", "4096,721", "--images", 2).err


def test_unequal_lengths_add_up_and_repeat_to_fill_the_batch(cli):
    each = [cli(*LLAMA, "--seq-len", length).json["total_flops"] for length in (4096, 700, 700)]
    assert cli(*LLAMA, "--seq-len", "4096,700,700").json["total_flops"] == sum(each)
    assert cli(*LLAMA, "--seq-len", "4096,700,700", "--global-batch", 6).json["total_flops"] == 2 * sum(each)


def test_mfu_and_hfu_follow_the_textbook_formula(cli):
    # 6 FLOPs a token for each weight in a matrix, and 6 x layers x width x length for causal attention.
    layer, head, attention = 218_103_808, 128_256 * 4096, 32 * 4096 * 8192
    tokens, capacity = 64 * 8192, 8 * 8.0 * 989e12
    command = (*LLAMA, "--seq-len", 8192, "--global-batch", 64, "--step-time", 8, "--devices", 8)
    reruns = {"none": 0, "selective": 2 * attention, "full": 2 * (32 * layer + attention)}
    for recompute, rerun in reruns.items():
        report = cli(*command, "--device", "h100-sxm-80gb", "--recompute", recompute).json
        assert report["total_flops"] == 6 * (32 * layer + head + attention) * tokens
        assert report["mfu"] == pytest.approx(report["total_flops"] / capacity)
        assert report["hfu"] - report["mfu"] == pytest.approx(rerun * tokens / capacity)
    assert cli(*command).json["mfu"] is None


def test_mtp_is_a_part_of_its_own(cli):
    command = ("flops", "--model", "deepseek-v3", "--seq-len", 4096, "--json")
    with_mtp, without = cli(*command).json, cli(*command, "--no-mtp").json
    parts = {part["part"]: part["forward_flops"] + part["backward_flops"] for part in without["parts"]}
    attention = (parts["attention_projections"] + parts["attention_core"]) // 61
    experts = (parts["router"] + parts["routed_experts"] + parts["shared_experts"]) // 58
    assert with_mtp["mtp_flops"] == attention + experts + parts["head"] + 6 * 4096 * 2 * 7168**2
    assert with_mtp["text_decoder_flops"] == without["total_flops"]
    assert with_mtp["total_flops"] == without["total_flops"] + with_mtp["mtp_flops"]


def test_a_step_time_that_cannot_be_real_gets_warnings(cli):
    outcome = cli(*KIMI, "--seq-len", 8192, "--step-time", 0.01, "--devices", 16, "--device", "910b-64gb")
    assert "above the device's peak" in outcome.err and "cannot hold" in outcome.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--seq-len 0", "--seq-len must be a whole number of at least 1"),
        ("--seq-len 8q", "not a whole number"),
        ("--seq-len 8,000", "not 8,000"),
        ("--batch_size -1", "--global-batch must be"),
        ("--seq-len 5,6 --global-batch 3", "no multiple of the 2 lengths"),
        ("--images -1", "number of images"),
        ("--width 0 --height 5", "image width"),
        ("--width 5 --height -5", "image height"),
        ("--width 5", "both --width and --height"),
        ("--image-size big", "1024x768"),
        ("--image-min-pixels 900 --image-max-pixels 800", "above the greatest"),
        ("--latency 0 --n_npu 8", "positive number of seconds"),
        ("--latency nan --n_npu 8", "positive number of seconds"),
        ("--latency 1 --n_npu 0", "--devices must be"),
        ("--latency 1", "needs both"),
        ("--recompute some", "none, selective or full"),
        ("--device v100-sxm-32gb --dtype bf16", "Use --dtype fp16"),
        ("--model llama3-8b --images 1", "no vision tower"),
        ("--model qwen2.5-vl-7b --image-size 5000x10", "at most 200 times"),
    ],
)
def test_bad_input_gets_a_clear_message(cli, flags, words):
    assert words in cli(*KIMI, "--seq-len", 1024, *flags.split(), code=2).err
