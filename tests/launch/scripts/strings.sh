#!/bin/bash
# 预训练脚本: flags in multi-line strings, as MindSpeed-LLM's examples have them.
export CUDA_DEVICE_MAX_CONNECTIONS=1

GPUS_PER_NODE=8; NNODES=2; NODE_RANK=0
MASTER_ADDR=localhost #主节点IP
WORLD_SIZE=$(($GPUS_PER_NODE*$NNODES))

DATA_PATH="your data path"
ROOT=/data; RUN=seven
CKPT=$ROOT/$RUN/ckpt
export TP=2
PP=4
CP=2
MBS=2

DISTRIBUTED_ARGS="
    --nproc_per_node $GPUS_PER_NODE \
    --nnodes $NNODES \
    --node_rank $NODE_RANK \
    --master_addr $MASTER_ADDR
"

GPT_ARGS="
    --tensor-model-parallel-size ${TP} \
    --pipeline-model-parallel-size ${PP} \
    --num-layer-list 7,9,9,7 \
    --sequence-parallel \
    --num-layers 32 \
    --hidden-size 4096 \
    --ffn-hidden-size 11008 \
    --num-attention-heads 32 \
    --seq-length 4096 \
    --padded-vocab-size 32000 \
    --micro-batch-size $MBS \
    --global-batch-size 256 \
    --swiglu \
    --bf16 \
    --overlap-grad-reduce \
    --overlap-param-gather \
    --use-distributed-optimizer
"

UNUSED_ARGS="--recompute-granularity selective --expert-model-parallel-size 4"

torchrun $DISTRIBUTED_ARGS pretrain_gpt.py \
    $GPT_ARGS \
    $MOE_ARGS \
    --data-path $DATA_PATH \
    --save $CKPT \
    | tee train_tp${TP}.log
