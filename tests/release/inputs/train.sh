NNODES=2
GPT_ARGS="
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32
    --group-query-attention --num-query-groups 8 --vocab-size 128256 --swiglu --bf16
    --tensor-model-parallel-size 4 --sequence-parallel
    --seq-length 4096 --micro-batch-size 1 --global-batch-size 64
"
torchrun --nnodes $NNODES --nproc_per_node 8 pretrain_gpt.py $GPT_ARGS
