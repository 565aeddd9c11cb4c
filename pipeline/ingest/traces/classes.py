"""Sorts kernels, and the operators of a CPU, into classes by their names."""

import re

from pipeline.spec.trace import COPIES, IDLE

_COMMUNICATION = re.compile(
    r"nccl|rccl|msccl|hccl|hcom_|^gloo:|^c10d::|^_c10d_functional|deep_ep::|dpsk::ep::|hybrid_?ep|userbuffers"
)
_COLLECTIVES = (
    ("reduce_scatter", r"reduce_?scatter|_rs\b|_rs_"),
    ("all_reduce", r"all_?reduce"),
    ("all_gather", r"all_?gather|_ag\b|_ag_"),
    ("all_to_all", r"all_?to_?all|deep_ep::|dpsk::ep::|hybrid_?ep"),
    ("send_recv", r"send|recv|receive"),
)
_COMPUTE = (
    # Inductor names a kernel after all the operators around it, so only its templates are what they say.
    ("attention", r"^triton_tem.*attention|^triton_flex"),
    ("matmul", r"^triton_tem"),
    ("elementwise", r"^triton_(poi|red|per|spl|for)"),
    (
        "attention",
        r"flash|fmha|attention|attn|sdpa|scaled_dot_product|scaled_(upper_triang_)?(masked_)?softmax",
    ),
    (
        "experts",
        r"grouped_?(ge)?mm|group_?gemm|groupproblemshape|moe|expert|(?<!::)permute_|sort_chunks|\bgmm",
    ),
    ("optimizer", r"adam|multi_tensor|_foreach_|lamb_|sgd"),
    ("matmul", r"gemm|gemv|nvjet|cublas|xmma|^cijk_|matmul|^aten::(_scaled_|add|b|badd?b|addb)?mm$|_linear$"),
)
_COPYING = ("aten::copy_", "aten::_to_copy", "aten::clone")
_LAYER_GROUP = re.compile(
    r"tensor_model|context_parallel|expert_(model|tensor)|tensor_and_|mesh_(e?tp|cp|ep)\b"
)
_NUMBERED = re.compile(r"^(triton_.*?)_\d+$|^(## Call CompiledFxGraph).*|^(Torch-Compiled Region).*")


def collective_class(name: str) -> str:
    lower = name.lower()
    return next((found for found, mark in _COLLECTIVES if re.search(mark, lower)), "other_collective")


def kernel_class(name: str) -> str | None:
    """None if the name does not tell."""
    lower = name.lower()
    if not lower.startswith("triton_") and _COMMUNICATION.search(lower):
        return collective_class(lower.partition("(")[0])
    # The type arguments of PyTorch's own elementwise kernels name all sorts of things.
    if "elementwise_kernel" in lower:
        return "elementwise"
    return next((found for found, mark in _COMPUTE if re.search(mark, lower)), None)


def operator_class(name: str, is_annotation: bool) -> str:
    """For the time that a CPU spends in an operator itself, and not in those that it calls.

    An annotation or a Python function does no work of its own: the interpreter runs, sleeps or waits.
    """
    if name.startswith("gloo:"):
        return collective_class(name)
    if is_annotation or "::" not in name or name.startswith(("autograd::", "torch::autograd")):
        return IDLE
    return COPIES if name in _COPYING else kernel_class(name) or "elementwise"


def is_layer_group(description: str) -> bool:
    """Whether Megatron's or torchtitan's name for a process group is that of tp, cp or ep."""
    return _LAYER_GROUP.search(description.lower()) is not None and "data" not in description.lower()


def lasting_name(name: str) -> str:
    """Without the serial numbers and hashes that change whenever a model is compiled again."""
    match = _NUMBERED.match(name)
    return next(filter(None, match.groups())) if match else name.removeprefix("void ")
