cd . && OMP_NUM_THREADS=1 torchrun --nnodes 2 --nproc_per_node 8 pretrain_gpt.py \
	--num-layers 32 --hidden-size 4096 --ffn-hidden-size 11008 --num-attention-heads 32 \
	--seq-length 4096 --vocab-size 32000 --swiglu --bf16 `# the model` \
	--tensor-model-parallel-size 1 \
	--tensor-model-parallel-size 2 \
	--pipeline-model-parallel-size=4 --sequence-parallel \
	--pipeline-model-parallel-layout Et\*7\|t\*9\|t\*9\|t\*7L \
	--micro-batch-size 2 --global-batch-size 256 \
	--use-distributed-optimizer
touch finished
