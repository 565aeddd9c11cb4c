"""From a script's flags to the model, the cluster and today's plan."""

import pytest

from pipeline.spec.errors import InputError
from pipeline.workflows.catalog import find_model
from pipeline.workflows.script import read_script
from tests.launch.plans import SCRIPTS

LLAMA = (
    "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --swiglu --bf16 "
    "--group-query-attention --num-query-groups 8 --seq-length 8192 --micro-batch-size 1 "
    "--disable-bias-linear --normalization RMSNorm --position-embedding-type rope "
    "--untie-embeddings-and-output-weights"
)
DEEPSEEK = (
    "--hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128 --swiglu --disable-bias-linear "
    "--bf16 --num-experts 256 --moe-router-topk 8 --q-lora-rank 1536 --kv-lora-rank 512 --v-head-dim 128 "
    "--mtp-num-layers 1 --micro-batch-size 1 --pipeline-model-parallel-size 8 --tensor-model-parallel-size 2"
)
START = "torchrun --nnodes 4 --nproc_per_node 8 pretrain_gpt.py"


@pytest.fixture
def read(tmp_path):
    def read(code, **variables):
        (tmp_path / "t.sh").write_text(code)
        return read_script(tmp_path / "t.sh", variables)

    return read


@pytest.mark.parametrize(
    ("dialect", "target", "split"),
    [
        (
            "--num-layers 61 --moe-layer-freq '([0]*3+[1]*58)' --moe-ffn-hidden-size 2048 "
            "--vocab-size 129280 --moe-shared-expert-intermediate-size 2048 "
            "--multi-latent-attention --qk-head-dim 128 "
            "--qk-pos-emb-head-dim 64 --pipeline-model-parallel-layout 'E(t*8|)*7t*5mL' "
            "--expert-model-parallel-size 4 --expert-tensor-parallel-size 1",
            None,
            (*[8] * 7, 5),
        ),
        (
            "--num-layers 64 --noop-layers 0,62,63 --first-k-dense-replace 4 --moe-layer-freq 1 "
            "--n-shared-experts 1 "
            "--moe-intermediate-size 2048 --padded-vocab-size 129280 --multi-head-latent-attention "
            "--qk-nope-head-dim 128 --qk-rope-head-dim 64 --expert-model-parallel-size 2 --moe-tp-extend-ep",
            "mindspeed",
            (7, *[8] * 6, 6),
        ),
    ],
)
def test_both_dialects_describe_deepseek(read, dialect, target, split):
    job, preset = read(f"{START} {DEEPSEEK} {dialect}"), find_model("deepseek-v3")
    for part in ("layers", "hidden", "heads", "head_dim", "vocab", "mla", "mtp_layers", "layer_names"):
        assert getattr(job.recipe.model, part) == getattr(preset, part)
    assert (job.recipe.model.experts.ffn_hidden, job.recipe.model.experts.shared_ffn_hidden) == (2048, 2048)
    assert (job.recipe.target and job.recipe.target.framework) == target
    assert (job.strategy.layout.ep, job.strategy.layout.etp, job.strategy.layers_per_chunk) == (4, 1, split)


@pytest.mark.parametrize(
    ("flags", "chunks", "recompute"),
    [
        ("--num-layers-per-virtual-pipeline-stage 4 --recompute-activations", (4,) * 8, "selective"),
        ("--num-virtual-stages-per-pipeline-rank 2 --checkpoint-activations", (4,) * 8, "full"),
        ("--decoder-last-pipeline-num-layers 5 --recompute-method block", (9, 9, 9, 5), "none"),
        (
            "--num-layers 30 --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split",
            (7, 8, 8, 7),
            "none",
        ),
        ("--pipeline-num-transformer-layers '[[1,2],[3,4],[5,6],[7,4]]'", (1, 3, 5, 7, 2, 4, 6, 4), "none"),
        ("--recompute-granularity full --recompute-method block --recompute-num-layers 3", (8,) * 4, "3"),
        (
            "--recompute-granularity full --recompute-method uniform --recompute-num-layers 2",
            (8,) * 4,
            "full",
        ),
    ],
)
def test_splits_and_recompute(read, flags, chunks, recompute):
    strategy = read(f"{START} {LLAMA} --pipeline-model-parallel-size 4 {flags}").strategy
    assert (strategy.layers_per_chunk, strategy.recompute) == (chunks, recompute)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-layers 30 --pipeline-model-parallel-size 4", "30 layers do not divide over 4"),
        (
            "--num-layers 80 --pipeline-model-parallel-size 16 --num-layers-per-virtual-pipeline-stage 2",
            "divide 5",
        ),
        ("--pipeline-model-parallel-size 2 --num-layer-list 16,15", "places 31 layers"),
        ("--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout 'E(t*999999|)*999999L'", "limit"),
        ("--tensor-model-parallel-size 3", "does not divide 32 devices"),
    ],
)
def test_a_plan_that_would_lose_layers_is_not_taken_for_one(read, flags, message):
    job = read(f"{START} {LLAMA} {flags}")
    assert job.strategy is None
    assert message in job.missing["strategy"]


def test_the_vocabulary_comes_from_a_preset_of_the_same_shape_or_is_asked_for(read):
    qwen = "--num-layers 36 --ffn-hidden-size 12288"
    job = read(f"{START} {LLAMA} {qwen}")
    assert job.recipe.model.vocab == 151936
    assert "states no vocabulary" in job.notes[0]
    assert read(f"{START} {LLAMA} --tokenizer-model /hf/Meta-Llama-3-8B").recipe.model.vocab == 128256
    assert "--vocab-size" in read(f"{START} {LLAMA} --num-layers 5").missing["model"]


def test_unknowns_that_matter_are_named_and_taken_from_set(read):
    code = (
        "source env.sh\nPORT=$(shuf -n 1 -i 1-9)\nNODES=$(wc -l < hosts)\nTP=$2\nDATA=<your data path>\n"
        f"torchrun --nnodes $NODES --nproc_per_node 8 --master_port $PORT t.py {LLAMA} --data-path $DATA \\\n"
        "  --global-batch-size $((BATCH * 2)) --tensor-model-parallel-size $TP $EXTRA_ARGS"
    )
    with pytest.raises(
        InputError, match=r"line 4: --tensor-model-parallel-size depends on \$2.*--set 2=VALUE.*NODES, .BATCH"
    ):
        read(code)
    job = read(code, TP="2")
    assert "line 3: --nnodes depends on $NODES" in job.missing["nodes"]
    assert "sourced on line 1" in job.missing["global_batch"]
    assert "$EXTRA_ARGS" in job.notes[0]
    assert "PORT" not in str(job.missing) + str(job.notes)

    job = read(code, NODES="4", BATCH="32", EXTRA_ARGS="--sequence-parallel", TYPO="1", **{"2": "4"})
    assert (job.nodes, job.recipe.global_batch, job.strategy.describe()) == (
        4,
        64,
        "tp4 sp pp1 dp8 mb1 zero0",
    )
    assert "--set TYPO had no effect" in job.notes[0]


def test_a_branch_on_an_unknown_matters_only_for_the_flags_that_it_sets(read):
    code = f'A="{LLAMA} --vocab-size 9"\nif [ $1 = yes ]; then A="$A FLAG"; fi\n{START} $A'
    assert read(code.replace("FLAG", "--load here")).recipe.model.layers == 32
    with pytest.raises(InputError, match=r"line 2: whether --sequence-parallel is passed depends on \$1"):
        read(code.replace("FLAG", "--sequence-parallel"))


def test_guards_that_end_the_script_are_passed(read):
    guards = '[ -z "$DATA" ] && { echo usage; exit 1; }\nif [ ! -f t.py ]; then exit 1; fi\n'
    assert read(f"{guards}{START} {LLAMA}").layers == 32


def test_defaults_and_flags_that_are_not_priced_are_said(read):
    job = read(f"{START} {LLAMA} --vocab-size 9 --global-batch-size ${{GBS:-64}} --swap-attention")
    assert "GBS=64" in job.notes[0]
    assert "--swap-attention" in job.notes[1]


def test_a_conversion_before_the_training_is_not_the_job(read):
    assert read(f"python tools/convert_ckpt.py --num-layers 1\n{START} {LLAMA}").layers == 32


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("name", ["strings.sh", "heredoc.sh", "slurm.sh"])
def test_a_script_saved_on_windows_reads_the_same(name, encoding, tmp_path):
    path = tmp_path / "训练 脚本" / name
    path.parent.mkdir()
    path.write_text((SCRIPTS / name).read_text(), encoding=encoding, newline="\r\n")
    saved, clean = read_script(path), read_script(SCRIPTS / name)
    assert (saved.arguments, saved.nodes, saved.strategy) == (clean.arguments, clean.nodes, clean.strategy)
