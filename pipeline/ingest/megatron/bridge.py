"""Megatron-Bridge's "Configuration Summary", which stands where Megatron-LM has its argument dump."""

import re
from collections.abc import Mapping

SUMMARY = "Configuration Summary (Non-Default"
STEP_TIME = re.compile(r"Step Time : (\d{1,12}\.\d+)s")
"""Rank 0 prints this; the usual line comes from the last rank."""

_END = re.compile(r"={70}")
_FIELD = re.compile(
    r"\[(\w+)\](?::| Non-default)|  ([a-z]\w*): ([^\n]*?)(?:  \(Mcore default: [^\n]*)?$", re.M
)
_RENAMED = {"num_moe_experts": "num_experts", "gated_linear_unit": "swiglu", "sequence_length": "seq_length"}


def is_bridge(head: str) -> bool:
    return SUMMARY in head or STEP_TIME.search(head) is not None


def read_summary(head: str) -> dict[str, str]:
    """By Megatron's names. Fields at Megatron Core's defaults are absent, as tp is when it is 1."""
    start = head.find(SUMMARY)
    rules = list(_END.finditer(head, start, start + 2**20))[:2] if start >= 0 else []
    if not rules:
        return {}
    fields: dict[str, str] = {}
    section = ""
    for title, name, value in _FIELD.findall(head[rules[0].end() : rules[1].start() if rules[1:] else None]):
        section = title or section
        # The validation section has a batch size of its own.
        if name and not (section == "validation" and name.endswith("batch_size")):
            fields.setdefault(_RENAMED.get(name, name), value.strip().strip("'"))
    return dict(sorted(fields.items()))


def as_dump(summary: Mapping[str, str]) -> dict[str, str]:
    """With what Megatron-LM's command line would have added."""
    added = {
        "transformer_impl": "transformer_engine",
        "use_mcore_models": "True",
        "use_legacy_models": "False",
    }
    if "num_query_groups" in summary:
        added["group_query_attention"] = "True"
    return added | dict(summary)
