"""The models that torchtitan ships, as its model and flavor names. A test holds them to its source."""

from typing import NamedTuple

from pipeline.spec.model import Model


class Flavor(NamedTuple):
    model: str
    name: str
    preset: str | None
    """Ours, of the same shape."""
    sizes: tuple[int, int, int, int, int]
    """Layers, hidden, heads, vocabulary and experts, by which a fine-tuned or renamed model is known too."""
    max_seq_len: int
    """In 0.4, which refuses more."""
    versions: tuple[str, ...] = ("0.2", "0.4")


_LLAMA, _QWEN, _DEEPSEEK = 131_072, 40_960, 16_384
FLAVORS = (
    Flavor("llama3", "debugmodel", None, (6, 256, 16, 2048, 0), _LLAMA),
    Flavor("llama3", "1B", "llama3.2-1b", (16, 2048, 32, 128_256, 0), _LLAMA, ("0.4",)),
    Flavor("llama3", "3B", "llama3.2-3b", (28, 3072, 24, 128_256, 0), _LLAMA, ("0.4",)),
    Flavor("llama3", "8B", "llama3.1-8b", (32, 4096, 32, 128_256, 0), _LLAMA),
    Flavor("llama3", "70B", "llama3.1-70b", (80, 8192, 64, 128_256, 0), _LLAMA),
    Flavor("llama3", "405B", "llama3.1-405b", (126, 16_384, 128, 128_256, 0), _LLAMA),
    Flavor("llama4", "17bx16e_irope", "llama4-scout", (48, 5120, 40, 202_048, 16), 0, ("0.2",)),
    Flavor("llama4", "17bx128e_irope", "llama4-maverick", (48, 5120, 40, 202_048, 128), 0, ("0.2",)),
    Flavor("qwen3", "0.6B", "qwen3-0.6b", (28, 1024, 16, 151_936, 0), _QWEN),
    Flavor("qwen3", "1.7B", "qwen3-1.7b", (28, 2048, 16, 151_936, 0), _QWEN),
    Flavor("qwen3", "4B", "qwen3-4b", (36, 2560, 32, 151_936, 0), _QWEN),
    Flavor("qwen3", "8B", "qwen3-8b", (36, 4096, 32, 151_936, 0), _QWEN),
    Flavor("qwen3", "14B", "qwen3-14b", (40, 5120, 40, 151_936, 0), _QWEN),
    Flavor("qwen3", "32B", "qwen3-32b", (64, 5120, 64, 151_936, 0), _QWEN),
    Flavor("qwen3", "30B-A3B", "qwen3-30b-a3b", (48, 2048, 32, 151_936, 128), _QWEN),
    Flavor("qwen3", "235B-A22B", "qwen3-235b-a22b", (94, 4096, 64, 151_936, 128), _QWEN),
    Flavor("deepseek_v3", "16B", "deepseek-v2-lite", (27, 2048, 16, 102_400, 64), _DEEPSEEK),
    Flavor("deepseek_v3", "236B", "deepseek-v2", (60, 5120, 128, 102_400, 160), _DEEPSEEK),
    Flavor("deepseek_v3", "671B", "deepseek-v3", (61, 7168, 128, 129_280, 256), _DEEPSEEK),
    Flavor("gpt_oss", "20b", "gpt-oss-20b", (24, 2880, 64, 201_088, 32), _LLAMA),
    Flavor("gpt_oss", "120b", "gpt-oss-120b", (36, 2880, 64, 201_088, 128), _LLAMA),
)


def flavor_of(shape: Model | None, version: str) -> Flavor | None:
    """`version` is 0.2 or 0.4."""
    if shape is None or shape.indexer:
        return None
    sizes = shape.layers, shape.hidden, shape.heads, shape.vocab, shape.experts.count if shape.experts else 0
    return next((each for each in FLAVORS if each.sizes == sizes and version in each.versions), None)


def flavor_named(model: str, name: str) -> Flavor | None:
    """A suffix, as in 8B_flex, chooses only the attention."""
    size = name.partition("_")[0]
    return next(
        (each for each in FLAVORS if (each.model, each.name.partition("_")[0]) == (model, size)), None
    )
