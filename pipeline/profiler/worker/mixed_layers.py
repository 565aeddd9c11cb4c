# mypy: allow-subclassing-any
"""Layers that are not one attention and one MLP, from transformers' own mixers."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Sequence

import torch

from pipeline.profiler.worker.plan import BlockShape
from pipeline.profiler.worker.transformers_layers import ATTENTION_NAME, family_module


class _Reached(Exception):
    """Ends a forward pass at the mixer."""


class _ArgumentCatcher(torch.nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> None:
        self.arguments = {name: value for name, value in kwargs.items() if name != "hidden_states"}
        raise _Reached


def one_layer_model(shape: BlockShape, share: Callable[[int], int], flash: bool) -> Any:
    """A model with this rank's share of the mixer, and next to nothing else. Call it on the meta device."""
    import transformers

    recipe = shape.mixer or {}
    values = {
        key: share(value) if key in recipe["sharded"] else value for key, value in recipe["config"].items()
    }
    values.update(hidden_size=shape.hidden, num_hidden_layers=1, vocab_size=8)
    values.update(dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")))
    if "moe_intermediate_size" not in values:
        values["intermediate_size"] = 8
    config = transformers.AutoConfig.for_model(recipe["model_type"], **values)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    if not recipe.get("own_mask"):
        config._attn_implementation = ATTENTION_NAME
    elif flash and not recipe.get("eager"):
        config._attn_implementation = "sdpa"
    return model


def cut_mixer(model: Any, shape: BlockShape, hidden: Any) -> tuple[Any, dict[str, Any]]:
    """The model's mixer, and what the model passes it beside `hidden`: each family has its own masks."""
    recipe, layer, catcher = shape.mixer or {}, model.layers[0], _ArgumentCatcher()
    mixer = getattr(layer, recipe["attribute"])
    setattr(layer, recipe["attribute"], catcher)
    with torch.no_grad(), contextlib.suppress(_Reached):
        model(inputs_embeds=hidden, use_cache=False)
    if getattr(mixer, "skip_topk", False):
        # What an earlier layer's indexer would have picked: here, the nearest keys.
        batch, tokens = hidden.shape[:2]
        places = torch.arange(tokens, device=hidden.device)
        nearest = (places[:, None] - places[: recipe["config"]["index_topk"]]).clamp(min=-1)
        catcher.arguments["prev_topk_indices"] = nearest.expand(batch, -1, -1).int()
    return mixer, catcher.arguments


def hyper_connection(shape: BlockShape) -> Any:
    family = family_module("deepseek_v4")
    return family.DeepseekV4HyperConnection(
        family.DeepseekV4Config(hidden_size=shape.hidden, hc_mult=shape.streams)
    )


class Part(torch.nn.Module):
    """A norm, a mixer or a feed-forward module, and the residual."""

    def __init__(self, norm: Any, inner: Any, arguments: dict[str, Any], connection: Any) -> None:
        super().__init__()
        self.norm, self.inner, self.arguments, self.connection = norm, inner, arguments, connection

    def _output(self, hidden: Any) -> Any:
        output = self.inner(self.norm(hidden), **self.arguments)
        return output[0] if isinstance(output, tuple) else output

    def forward(self, hidden: Any) -> Any:
        if self.connection is None:
            return hidden + self._output(hidden)
        spread, mixing, collapsed = self.connection(hidden)
        written = spread.to(hidden.dtype).unsqueeze(-1) * self._output(collapsed).unsqueeze(-2)
        return written + mixing.to(hidden.dtype).transpose(-1, -2) @ hidden


def mixer_notes(shapes: Sequence[BlockShape], installed: Callable[[str], bool], on_cuda: bool) -> list[str]:
    """Where transformers runs reference code that a training framework would not."""
    recipes = [shape.mixer for shape in shapes if shape.mixer]
    kernels = {"mamba_num_heads": ("Mamba", "mamba_ssm"), "linear_num_key_heads": ("Linear attention", "fla")}
    notes = [
        f"{name} ran in transformers' reference code, which takes several times the time and memory of "
        f"the CUDA kernels in the package {package}."
        for key, (name, package) in kernels.items()
        if any(key in recipe["config"] for recipe in recipes) and not (on_cuda and installed(package))
    ]
    if any(recipe.get("own_mask") for recipe in recipes):
        notes.append(
            "transformers works out sparse attention over all keys and masks it afterwards, so these layers "
            "take more time and memory than with a sparse kernel."
        )
    return notes
