#!/bin/bash
#SBATCH --job-name=seven
#SBATCH --nodes=2            # whole nodes
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:a100:8

MASTER_ADDR=$(echo node1 node2 | cut -d' ' -f1)
NNODES=$SLURM_NNODES
TP=2 PP=4
MICRO=2
GLOBAL=$(( MICRO * $(( NNODES * 8 / (TP * PP) )) * 64 ))

cat <<EOT > settings.json
{"micro": $MICRO, "note": "--tensor-model-parallel-size 64, it's not a flag"}
EOT

ARGS=" \
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 11008 \
    --num-attention-heads 32 --seq-length 4096 --vocab-size 32000 \
    --swiglu --bf16 --sequence-parallel \
    --decoder-first-pipeline-num-layers 7 --decoder-last-pipeline-num-layers 7 \
    --micro-batch-size $MICRO \
    --global-batch-size $GLOBAL \
    --use-distributed-optimizer \
    --note 'two words' \
    "
export LAUNCHER="python -u -m torch.distributed.run --nproc_per_node 8 --nnodes $NNODES \
    --rdzv_endpoint $MASTER_ADDR:6000"
export CMD="`pwd`/pretrain_gpt.py --tensor-model-parallel-size $TP --pipeline-model-parallel-size $PP $ARGS"

echo $CMD > /dev/null
srun --wait=60 bash -c "$LAUNCHER --node_rank \$SLURM_PROCID $CMD" 2>&1 | tee -a main.log
