"""Small made-up files in each format that `ingest` reads."""

import json

BLOCK_HEADER = (
    "block,tp,micro_batch,seq_len,forward_us,backward_us,output_bytes,weight_bytes,activation_bytes"
)
COST_HEADER = (
    "forward-compute,backward_compute,input_size,output_size,weights,activations,fwd_reserved,bwd_reserved"
)
MADE_UP_BANDWIDTH = "1,2,4,8,16,32,64,128,256,512,1024\r\n3,6,9,12,15,17,18,18,18,19,19\r\n"


def native_folder(folder, **changes):
    folder.mkdir(parents=True)
    blocks = [("embedding", "embedding", 1), ("layer", "layer", 32), ("head", "head", 1)]
    info = {
        "format": 1,
        "name": "tiny",
        "model": "toy",
        "blocks": [dict(zip(("name", "role", "count"), block, strict=True)) for block in blocks],
        "dtype": "bf16",
        "device": "a100-sxm-80gb",
    }
    (folder / "profile.json").write_text(json.dumps(info | changes))
    rows = [
        f"{name},{tp},{size},2048,{1225.5 * size / tp},{2451.25 * size},8388608,"
        f"{50384896 // tp},{4096 * size}"
        for name, _, _ in blocks
        for tp in (1, 2)
        for size in (1, 2, 4)
    ]
    (folder / "blocks.csv").write_text("\n".join([BLOCK_HEADER, *rows, ""]))
    (folder / "links.csv").write_text("op,ranks,nodes,bytes,time_us\nsend_recv,2,2,1048576,91.5\n")
    return folder


def tinker_folder(folder, layers=1, shardings=((2, 1), (2, 4), (4, 1))):
    """A MoE whose layer has 64 MiB of dense weights and 1024 MiB of experts."""
    folder.mkdir(parents=True)
    lines = [f"config,block_name,{COST_HEADER}"]
    for tp, ep in shardings:
        for block in ("embedding", "transformer_block", "final_norm", "post_process"):
            weights = (64 + 1024 / ep) / tp if block == "transformer_block" else 8
            lines.append(f"a_tp9_7b_tp{tp}_sp1_ep{ep}_mbs1_algo0,{block},100.5,200.25,4,4,{weights},16,3,5")
        lines.append("")
    (folder / "profiled_data.csv").write_text("\r\n".join(lines), newline="")
    info = {"seq_length": 4096, "fp16": False, "bf16": True, "num_layers": layers}
    (folder / "model_info_seq4096.json").write_text(json.dumps(info))
    (folder / "p2p_intra_node.csv").write_text(MADE_UP_BANDWIDTH, newline="")
    return folder


def aceso_folder(folder, size="2_6B"):
    """A GPT with hidden size 2560 at sequence length 1024."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = [f"op_name,{COST_HEADER}", "encoder-embedding,1,2,0.004,5,250,5,0,0"]
    rows += [f"enc-op{index},10,20,5,5,{150 if index == 0 else 0},2,1,{index}" for index in range(13)]
    rows += ["final-layernorm,1,2,5,5,0,5,0,0", "gpt-post-process,3,4,5,0,250,9,0,0", ""]
    (folder / f"gpt_{size}_mbs1_tp1_algo0.csv").write_text("\n".join(rows))
    (folder / f"prim_gpt_{size}_all_gather_4gpus.csv").write_text(
        "data_size(MB),time(ms)\n20,1.5\n10,1000000.000\n4000,1000000000.000\n"
    )
    return folder


def nccl_log(times, hosts=("a",) * 4, name=None, factor=1.0, root=True, groups=1):
    """`times` maps bytes to microseconds; `factor` is bus over algorithm bandwidth."""
    lines = [f"# Collective test starting: {name}_perf"] if name else []
    lines += [
        "# nThread 1 nGpus 1 minBytes 8 maxBytes 1024 step: 2(factor) warmup iters: 5",
        "# Using devices",
    ]
    for rank, host in enumerate(hosts):
        group = f"Group {rank % groups:2}" if root else ""
        lines.append(f"#  Rank {rank:2} {group} Pid 7 on {host} device 0 [0x00] GPU")
    lines.append(
        f"#  size  count  type  redop {'root' * root}  time  algbw  busbw  #wrong  time  algbw  busbw"
    )
    for size, time_us in times.items():
        rates = f"{size / time_us / 1e3:6.2f}  {size / time_us / 1e3 * factor:6.2f}"
        start = f"{size:12}  {size // 4:12}  float  sum {'-1' * root}"
        lines.append(f"{start}  {time_us:7}  {rates}  0  {time_us + 1:7}  {rates}  N/A")
    return "\n".join([*lines, "# Avg bus bandwidth    : 1.5", ""])


def replace_in(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def kernels_folder(folder, device="my-card", tflops=400.0, **info):
    """The timings of a made-up device: its products all run at `tflops`, and its copies at 2 TB/s."""
    rows = [f"copy,bf16,1,{m},8192,1,{4 * m * 8192 / 2e6}" for m in (4096, 65536)]
    for repeat in (0.99, 1.0, 1.01):
        rows += [
            f"matmul,bf16,1,{m},{k},4096,{repeat * 2 * m * k * 4096 / tflops / 1e6}"
            for m in (4096, 16384)
            for k in (4096, 14336)
        ]
    folder.mkdir()
    (folder / "kernels.csv").write_text("\n".join(["kernel,dtype,count,m,k,n,time_us", *rows, ""]))
    document = {"format": 1, "name": folder.name, "device": device, "device_memory_bytes": 2**37, **info}
    (folder / "profile.json").write_text(json.dumps(document))
    return folder
