"""Which tp and cp sizes the mixers other than plain attention can take, under any framework."""

from pipeline.spec.model import Model


def mixer_fault(model: Model, tp: int, cp: int = 1) -> str | None:
    """Why the model's mixers cannot be sharded this way; None if they can.

    A recurrent mixer needs whole sequences, so cp shares out its heads as tp does. The rules are those of
    megatron-core: ssm/mamba_mixer.py, ssm/mamba_context_parallel.py and transformer_config.py.
    """
    ranks = f"tp {tp} x cp {cp}" if cp > 1 else f"tp {tp}"
    if mamba := model.mamba:
        if mamba.groups % tp:
            return f"tp {tp} does not divide the {mamba.groups} Mamba groups"
        if mamba.heads % (tp * cp):
            return f"{ranks} does not divide the {mamba.heads} Mamba heads"
        if mamba.groups % (tp * cp) and tp * cp % mamba.groups:
            return f"neither of {ranks} and the {mamba.groups} Mamba groups divides the other"
    if model.delta_net and model.delta_net.key_heads % (tp * cp):
        return f"{ranks} does not divide the {model.delta_net.key_heads} key heads of linear attention"
    if model.compression and model.compression.output_groups % tp:
        return f"tp {tp} does not divide the {model.compression.output_groups} output groups of attention"
    if model.window and (kv_heads := model.window.kv_heads) % tp and tp % kv_heads:
        return f"neither of tp {tp} and the {kv_heads} KV heads of the windowed layers divides the other"
    return None
