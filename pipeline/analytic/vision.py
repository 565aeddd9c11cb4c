"""The operations of a vision tower and its projector. Their tokens are the images' patches."""

from itertools import pairwise

from pipeline.analytic.attention import Scores, add_core
from pipeline.analytic.images import PatchGrid, patch_grid
from pipeline.analytic.masks import squared_runs
from pipeline.analytic.mlp import add_activation, add_mlp
from pipeline.analytic.table import Table, Work, share
from pipeline.spec.profile import Block
from pipeline.spec.vision import Images, Vision


def vision_table(vision: Vision, text_hidden: int, block: Block, work: Work, images: Images) -> Table:
    """The tower follows tp and sp. Every rank of a cp group runs all the images."""
    grid, count = patch_grid(vision, images), work.batch * images.count
    if block.role == "projector":
        table = Table(work, count * grid.tokens)
        for _ in range(1 + vision.extra_mergers):
            _add_projector(table, vision, text_hidden, count * grid.patches, images.trained)
        table.output_bytes = table.local_rows * text_hidden * work.element_bytes
        return table
    if block.name == "vision_embedding":
        table = Table(work, count * grid.patches)
        _add_embedding(table, vision)
    else:
        table = Table(work, count * (grid.patches + vision.class_token))
        windowed = block.name.startswith("window_")
        _add_layer(table, vision, count, grid, vision.window // vision.patch if windowed else 0)
    table.output_bytes = table.local_rows * vision.hidden * work.element_bytes
    return table


def _add_embedding(table: Table, vision: Vision) -> None:
    pixels = vision.channels * vision.frames * vision.patch**2
    table.linear("patch_embedding", "vision", pixels, vision.hidden, "replicated", vision.patch_bias)
    table.amend(backward_flops=table.operations[-1].flops)  # Pixels need no gradient.
    if vision.positions:
        table.residual("patch_positions", vision.hidden, False, "vision")
        table.amend(parameters=(vision.positions + vision.class_token) * vision.hidden)
    if vision.class_token:
        table.norm("vision_first_norm", vision.norm, vision.hidden, part="vision")
    if vision.pooling_head:
        # A query vector, attention, one norm and an MLP, all with biases.
        table.elementwise("pooling_head", "vision", 0, 0)
        matrices = 4 * vision.hidden**2 + 2 * vision.hidden * vision.ffn_hidden
        table.amend(parameters=matrices + 8 * vision.hidden + vision.ffn_hidden)
    if vision.final_norm:
        table.norm("vision_final_norm", vision.norm, vision.hidden, part="vision")


def _add_layer(table: Table, vision: Vision, images: int, grid: PatchGrid, window_patches: int) -> None:
    hidden, head_dim = vision.hidden, vision.hidden // vision.heads
    heads = share(vision.heads, table.work.sharding.tp)
    queries = keys = grid.patches + vision.class_token
    pairs = queries * keys
    if window_patches:
        keys = min(grid.rows, window_patches) * min(grid.columns, window_patches)
        pairs = squared_runs(grid.rows, window_patches) * squared_runs(grid.columns, window_patches)
    table.norm("attention_norm", vision.norm, hidden, part="vision")
    table.enter("qkv", hidden)
    table.linear("qkv", "vision", hidden, 3 * heads * head_dim, "column", vision.bias)
    if vision.extra_norms:
        for name, kind in (("q_norm", vision.norm), ("k_norm", vision.norm), ("v_norm", "no_weights")):
            table.norm(name, kind, head_dim, table.rows * heads, "vision")
        for _ in range(2):
            table.norm("output_norm", vision.norm, hidden, part="vision")
    scores = Scores(images, heads, heads, head_dim, head_dim, queries, keys, 2 * pairs)
    add_core(table, "vision", scores)
    table.linear("attention_output", "vision", heads * head_dim, hidden, "row", vision.bias)
    table.leave("attention_output", hidden)
    table.residual("attention_residual", hidden, False, "vision")
    table.norm("mlp_norm", vision.norm, hidden, part="vision")
    add_mlp(table, "mlp", "vision", hidden, vision.ffn_hidden, vision.gated_mlp, vision.bias)
    table.residual("mlp_residual", hidden, False, "vision")


def _add_projector(table: Table, vision: Vision, text_hidden: int, patches: int, tower_trained: bool) -> None:
    if vision.projector in ("pooled", "pooled_plain"):
        table.elementwise("pooling", "projector", patches * vision.hidden, patches * vision.hidden)
        kind = "rmsnorm" if vision.projector == "pooled" else "no_weights"
        table.norm("projector_norm", kind, vision.hidden, part="projector")
        table.linear("projector", "projector", vision.hidden, text_hidden, "replicated")
        return
    merged = vision.merge**2 * vision.hidden
    if vision.projector == "shuffled":
        widths = (merged, vision.projector_hidden, vision.projector_hidden, text_hidden)
        for inputs, outputs in pairwise(widths):
            table.linear("projector", "projector", inputs, outputs, "replicated")
        return
    if vision.projector == "merger":
        # The first merger norms each patch; DeepStack's further ones norm the merged patches.
        width = merged if table.operations else vision.hidden
        table.norm("projector_norm", vision.norm, width, table.local_rows * merged // width, "projector")
    inner = share(merged if vision.projector == "merger" else text_hidden, table.work.sharding.tp)
    table.enter("projector_up", merged)
    table.linear("projector_up", "projector", merged, inner, "column", True)
    if vision.projector == "mlp" and not tower_trained:
        table.amend(backward_flops=table.operations[-1].flops)  # Nothing in front of it needs a gradient.
    add_activation(table, "projector", "projector", table.rows * inner)
    table.linear("projector_down", "projector", inner, text_hidden, "row", True)
    table.leave("projector_down", text_hidden)
