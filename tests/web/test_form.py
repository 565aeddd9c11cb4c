"""What the form makes of typed numbers, of messages, of uploads and of the declared options. No browser."""

import json
import random

import pytest

from pipeline.planning.options import PlanRequest
from pipeline.spec.errors import InputError
from pipeline.spec.option import SEARCH, options_of
from pipeline.store.store import Store
from pipeline.web.numbers import without_separators
from pipeline.web.uploads import keep_upload
from pipeline.web.wording import in_fields

CONFIG = {
    "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32,
    "num_key_value_heads": 8, "num_hidden_layers": 32, "vocab_size": 128256, "tie_word_embeddings": False,
}  # fmt: skip


def test_numbers_read_back_however_they_are_grouped_and_parted():
    rng = random.Random(0)
    for _ in range(300):
        numbers = [rng.randrange(1, 10 ** rng.randint(1, 7)) for _ in range(rng.randint(1, 4))]
        typed = rng.choice((" ", ", ", "; ", ";")).join(
            format(each, rng.choice(("", ","))) for each in numbers
        )
        assert without_separators(typed) == ",".join(map(str, numbers))


@pytest.mark.parametrize(
    ("typed", "is_list", "read"),
    [
        ("4096,2500,700", False, "4096,2500,700"),
        ("1,500.5", False, "1500.5"),
        ("0,125", False, "0,125"),
        ("1,5", False, "1,5"),
        ("64,128", True, "64,128"),
        ("512, 1,024", True, "512,1024"),
    ],
)
def test_a_comma_that_is_no_thousands_separator_stays(typed, is_list, read):
    assert without_separators(typed, is_list) == read


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("It needs --devices (--n_npu).", "It needs “Devices”."),
        ("Try --nodes 16,32 or --no-overlap.", "Try “Nodes” 16,32 or “Overlap” off."),
        ("Add --overlap-grad-reduce.", None),
        ("Run stagewise search --nodes 2. Or --nodes 4.", "Run stagewise search --nodes 2. Or “Nodes” 4."),
        ("The model's name '--nodes' is `--nodes`.", None),
    ],
)
def test_flags_become_fields(message, shown):
    labels = {"devices": "Devices", "nodes": "Nodes", "overlap": "Overlap"}
    assert in_fields(message, labels) == (shown or message)


@pytest.mark.parametrize(
    ("file", "stated", "name"),
    [
        ("config.json", None, "llama-8.03b"),
        ("config (2).json", "meta-llama/Llama-3.1-8B", "Llama-3.1-8B"),
        ("config.json", "../..", "llama-8.03b"),
        ("our model.json", "/data/checkpoint", "our_model"),
    ],
)
def test_an_upload_is_named_after_what_it_is(home, tmp_path, file, stated, name):
    (tmp_path / file).write_text(json.dumps(CONFIG | ({"_name_or_path": stated} if stated else {})))
    kept = keep_upload(home, "model", tmp_path / file)
    assert (kept.stem, kept.parents[1]) == (name, home / "uploads")


def test_a_bad_upload_is_refused_by_its_own_name_and_not_kept(home, tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(InputError, match=r"^config\.json"):
        keep_upload(home, "model", tmp_path / "config.json")
    assert not home.exists()


def test_every_option_of_search_has_a_field_and_few_are_in_view():
    gr = pytest.importorskip("gradio")
    from pipeline.web.form import Form
    from pipeline.web.plan_fields import further_fields, main_fields
    from pipeline.web.site import Site

    form = Form(Site(Store(), "none", has_login=False, links_to_mlflow=False), "plan")
    with gr.Blocks(analytics_enabled=False):
        main_fields(form)
        in_view = len(form.fields)
        further_fields(form)
    declared = {
        name: option for name, (_, option) in options_of(PlanRequest).items() if SEARCH in option.commands
    }
    assert declared.keys() - form.fields.keys() == {"script", "variables", "tags"}
    assert in_view <= 8
    assert len({field.label for field in form.fields.values()}) == len(form.fields)
    for name, option in declared.items():
        if option.choices:
            assert [value for _, value in form.fields[name].choices] == ["", *option.choices]
    untouched = form.options({field: field.value for field in form.fields.values()})
    assert PlanRequest(**untouched).given().keys() == {"model", "device", "seq_len", "global_batch", "nodes"}
