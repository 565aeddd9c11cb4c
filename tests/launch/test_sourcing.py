"""Files that a script sources, and the guards that stop it."""

import os

import pytest

from pipeline.spec.errors import InputError
from pipeline.workflows.script import read_script
from tests.launch.plans import run_bash

LAUNCH = "torchrun t.py --micro-batch-size 1 ${SHAPE[@]}\n"
MODEL = """
kinds=()
for ((i=0; i<${LAYERS:-4}; i++)); do if (( i < 1 )); then kinds+=(0); else kinds+=(1); fi; done
printf -v FREQ "[%s]" "$(IFS=', '; echo "${kinds[*]}")"
SHAPE=(--num-layers ${LAYERS:-4} --moe-layer-freq $FREQ $1)
return
SHAPE=()
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "scripts" / "models").mkdir(parents=True)
    (tmp_path / "scripts" / "models" / "moe.sh").write_text(MODEL)
    (tmp_path / "scripts" / "models" / "small.sh").write_text(
        'LAYERS=2 source "$(dirname "${BASH_SOURCE[0]}")/moe.sh"\n'
    )
    return tmp_path / "scripts"


@pytest.mark.parametrize(
    "lines",
    [
        "source models/moe.sh",
        ". ./models/moe.sh --bf16",
        'HERE="$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" &>/dev/null && pwd)"\n. "$HERE/models/moe.sh"',
        'source "$(dirname "$0")/models/small.sh"',
        "LAYERS=6\nfor name in moe; do source models/$name.sh; done",
    ],
)
def test_a_sourced_file_is_read_as_bash_reads_it(folder, lines):
    (folder / "run.sh").write_text(f"{lines}\n{LAUNCH}")
    job = read_script(folder / "run.sh")
    assert list(job.arguments) == run_bash("run.sh", folder)[0][1:]
    assert any("moe.sh" in note for note in job.notes)


def test_a_path_on_the_cluster_is_found_by_its_end(folder):
    (folder / "run.sh").write_text(f"source /workspace/scripts/models/moe.sh\n{LAUNCH}")
    assert read_script(folder / "run.sh").layers == 4


@pytest.mark.parametrize("way", ["../outside.sh", "link.sh", "pipe", "x" * 300])
def test_only_plain_files_beside_the_script_are_read(folder, way):
    (folder.parent / "outside.sh").write_text(MODEL)
    (folder / "link.sh").symlink_to(folder.parent / "outside.sh")
    os.mkfifo(folder / "pipe")
    (folder / "run.sh").write_text(f"source {way}\n{LAUNCH}")
    missing = read_script(folder / "run.sh").missing["layers"]
    assert f"$SHAPE, which is never set, unless by {way[-200:]} (sourced on line 1)" in missing


def test_the_rest_of_a_checkout_is_beside_the_script(folder):
    (folder.parent / ".git").mkdir()
    (folder.parent / "outside.sh").write_text(MODEL)
    (folder / "run.sh").write_text(f"source ../outside.sh\n{LAUNCH}")
    assert read_script(folder / "run.sh").layers == 4


@pytest.mark.parametrize(
    ("sourced", "message"),
    [("#" * 600_000, "what it sources has 1,200,000 bytes"), ("source part.sh", "too deeply|past the limit")],
    ids=["large", "circular"],
)
def test_sourced_files_count_towards_the_limits(folder, sourced, message):
    (folder / "part.sh").write_text(sourced)
    (folder / "run.sh").write_text(f"source part.sh\nsource part.sh\n{LAUNCH}")
    with pytest.raises(InputError, match=message):
        read_script(folder / "run.sh")


def test_a_sourced_file_is_never_run(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "part.sh").write_text(
        "touch ran; A=$(echo x > ran); B=$(echo x; touch ran)\nSHAPE=(--num-layers 3)"
    )
    (folder / "run.sh").write_text(f"source part.sh\n{LAUNCH}")
    assert read_script(folder / "run.sh").layers == 3
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("guard", "message"),
    [
        (
            'A=${ADDRESS:-}\n[ -n "$A" ] || { echo no; exit 1; }',
            r"rests on \$ADDRESS. Give --set ADDRESS=VALUE",
        ),
        ("usage() { exit 2; }\nif [ $# -lt 1 ]; then usage; fi", r"rests on \$1. Give --set 1=VALUE"),
        ("case ${SIZE:-none} in 7B) ;; *) exit 1;; esac", "--set SIZE=VALUE"),
        ('DATA=""\nif [ -z "$DATA" ]; then exit 1; fi', r"\$DATA, which the script sets itself"),
    ],
)
def test_the_variable_behind_an_exit_is_named(tmp_path, guard, message):
    (tmp_path / "run.sh").write_text(f"{guard}\n{LAUNCH}")
    with pytest.raises(InputError, match=message):
        read_script(tmp_path / "run.sh")


def test_branches_that_cannot_be_settled_draw_on_a_fixed_allowance(tmp_path):
    (tmp_path / "run.sh").write_text("if [ $1 = a ]; then A=1; fi\n" * 4000 + LAUNCH)
    with pytest.raises(InputError, match=r"line 1\d\d\d: the script loops, branches"):
        read_script(tmp_path / "run.sh")
