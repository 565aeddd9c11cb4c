#!/bin/bash
size=seven
case "$size" in
  one|two) layers=4;;
  sev*) layers=32 ;;
  *) exit 1;;
esac
tp=2; pp=4; sp=true; ac=none
options="--num-layers ${layers} --hidden-size 4096"
options="${options} --ffn-hidden-size 11008 --num-attention-heads 32"
options+=" --seq-length 4096 --vocab-size 32000 --swiglu --bf16"
options="$options --tensor-model-parallel-size ${tp} --pipeline-model-parallel-size ${pp}"
options="$options --pipeline-model-parallel-layout 'Et*7|t*9|t*9|t*7L'"
options="$options --micro-batch-size 2 --global-batch-size 256 --data-path 0.3 a 0.7 b"
[ $sp = true ] && [ $tp -gt 1 ] && sp_option="--sequence-parallel"
if [ -z ${ZERO} ]; then
    zero_option=--use-distributed-optimizer
fi
if [ $ac = full ]; then
    options="$options --recompute-granularity full"
fi
run_cmd="deepspeed --num_nodes 2 --num_gpus 8 pretrain_gpt.py
  ${options} ${sp_option} ${zero_option} --save out/tp${tp}"
eval ${run_cmd}
