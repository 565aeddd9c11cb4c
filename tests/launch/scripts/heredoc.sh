#!/bin/bash
N=2
read -r -d '' MODEL <<'END'
--num-layers 36 --hidden-size 4096 --ffn-hidden-size 11008 --num-attention-heads 32
--noop-layers 7,8,34,35
--seq-length 4096 --vocab-size 32000 --swiglu --bf16
END
PARALLEL=$(cat <<END
    --tensor-model-parallel-size $N
    --pipeline-model-parallel-size $((N * 2))
    --sequence-parallel
    --use-distributed-optimizer
END
)
BATCH='--micro-batch-size 2 --global-batch-size 256'
for name in eval-iters num-workers; do EXTRA="$EXTRA --$name $N"; done

train() {
    local nodes=$1
    shift
    torchrun --nnodes=$nodes --nproc_per_node=8 "$@" $MODEL $PARALLEL $BATCH $EXTRA > out.log
    cat out.log
}
train 2 pretrain_gpt.py
