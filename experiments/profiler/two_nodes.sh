#!/usr/bin/env bash
# Two network namespaces stand in for two nodes. Each runs the one-file worker under torchrun, in an
# environment that holds torch alone. Needs root, iproute2 and `stagewise` on the PATH.
# Usage: experiments/profiler/two_nodes.sh [VENV_WITH_ONLY_TORCH]
set -euo pipefail

work=$(mktemp -d)
nodes=("sw$$a" "sw$$b")
launchers=()
clean_up() {
    kill "${launchers[@]}" 2>/dev/null || true
    wait
    for node in "${nodes[@]}"; do ip netns delete "$node" 2>/dev/null || true; done
    rm -rf "$work"
}
trap clean_up EXIT

venv=${1:-$work/venv}
if [ $# -eq 0 ]; then
    python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet torch==2.13.0
fi

for node in "${nodes[@]}"; do ip netns add "$node"; done
ip link add wire netns "${nodes[0]}" type veth peer name wire netns "${nodes[1]}"
for index in 0 1; do
    ip -n "${nodes[index]}" address add "192.0.2.$((index + 1))/24" dev wire
    ip -n "${nodes[index]}" link set wire up
    ip -n "${nodes[index]}" link set lo up
    # A known speed, to hold the measurement against.
    ip netns exec "${nodes[index]}" tc qdisc add dev wire root tbf rate 1gbit burst 256kb latency 100ms ||
        echo "This kernel cannot limit the wire's speed; going on without a limit." >&2
done

export STAGEWISE_HOME=$work/home STAGEWISE_TRACK=none
mkdir "$work/model"
cat >"$work/model/config.json" <<'JSON'
{"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 128, "intermediate_size": 256,
 "num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 512}
JSON
stagewise profile --model "$work/model" --seq-len 64 --micro-batch 1 --repeats 3 --name two-nodes \
    --write-worker "$work/worker.py"

for index in 0 1; do
    # The nodes share no folder.
    mkdir "$work/node$index"
    cp "$work/worker.py" "$work/node$index"
    ip netns exec "${nodes[index]}" env --ignore-environment --chdir "$work/node$index" \
        GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=1 "$venv/bin/torchrun" --nnodes 2 --nproc-per-node 2 \
        --node-rank "$index" --master-addr 192.0.2.1 worker.py &
    launchers+=($!)
done
for launcher in "${launchers[@]}"; do wait "$launcher"; done
launchers=()

stagewise ingest "$work/node0/stagewise-profile"
stagewise sql "SELECT op, ranks, nodes, round(bytes / median(time_us)) AS mb_per_s FROM link_samples
    WHERE bytes = 16777216 GROUP BY op, ranks, nodes, bytes ORDER BY nodes, ranks, op"
stagewise search --profile two-nodes --nodes 2 --global-batch 8
