"""Writes runs files."""

import csv

LLAMA = {
    "device": "h100-sxm-80gb",
    "devices": 16,
    "layers": 32,
    "hidden": 4096,
    "ffn_hidden": 14336,
    "gated_mlp": 1,
    "heads": 32,
    "kv_heads": 8,
    "vocab": 128256,
    "tied_embeddings": 0,
    "seq_len": 4096,
    "global_batch": 64,
    "micro_batch": 1,
    "zero": 1,
}
"""Llama-3-8B on two nodes."""


def write_runs(path, rows):
    """Each row changes LLAMA; None empties a cell."""
    rows = [LLAMA | row for row in rows]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({column: None for row in rows for column in row}))
        writer.writeheader()
        writer.writerows(rows)
    return path
