import pytest

from pipeline.spec.errors import InputError
from pipeline.workflows.job_file import request_from


@pytest.mark.parametrize("text", ["30%", "+30 %", "1.3", "1,3", "1.3x"])
def test_an_option_and_a_job_file_take_a_ratio_or_a_percentage(tmp_path, text):
    (tmp_path / "job.toml").write_text(f'imbalance = "{text}"')
    assert request_from({"imbalance": text}).imbalance == 1.3
    assert request_from({}, tmp_path / "job.toml").imbalance == 1.3


@pytest.mark.parametrize(
    ("text", "advice"), [("130%", "1.3 or 2.3 times"), ("much", "Write 1.3, or 30%"), ("0.3", "1.3 for 30%")]
)
def test_what_is_unclear_is_refused_with_the_fix(cli, text, advice):
    assert advice in cli("search", "--imbalance", text, code=2).err
    with pytest.raises(InputError, match=advice):
        request_from({"imbalance": text})
