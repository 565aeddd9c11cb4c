#!/usr/bin/env bash
set -euo pipefail
SAVE=${1:-"my checkpoints"}
: "${NUM_NODES:=2}"
TP=${TP:-2}
SIZE=7B

if [ "$SIZE" = 1B ]; then
    LAYERS=16 HIDDEN=2048
elif [[ $SIZE == 7* && $TP -le 8 ]]; then
    LAYERS=32 HIDDEN=4096
else
    echo "unknown size" >&2; exit 1
fi

LAUNCH=(--nproc-per-node=8 --nnodes="$NUM_NODES")
MODEL=(
    --num-layers "$LAYERS"  # it's a comment (with brackets)
    --hidden-size=$HIDDEN
    --ffn-hidden-size $(( (HIDDEN * 8 / 3 + 255) / $(( 2 ** $((4 * 2)) )) * 256 ))
    --num-attention-heads 32 --seq-length 4096 --vocab-size 32000
    --swiglu --bf16
    # --context-parallel-size 2
)
PARALLEL=(
    "--tensor-model-parallel-size" "$TP"
    --pipeline-model-parallel-size=4
    --pipeline-model-parallel-layout "Et*7|(t*9|)*2t*7L"
    --use-distributed-optimizer
)
if (( TP > 1 )); then
    PARALLEL+=("--sequence-parallel")
fi
TRAIN=(--micro-batch-size 2 --global-batch-size 256 --rampup-batch-size 32 32 1000)
TRAIN+=("${PARALLEL[@]}")

if [ -f "$SAVE/latest" ]; then TRAIN+=(--load "$SAVE"); fi

torchrun "${LAUNCH[@]}" pretrain_gpt.py "${MODEL[@]}" "${TRAIN[@]}" --save "$SAVE" 2>&1 | tee -a log.txt
