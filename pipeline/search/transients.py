"""Memory that is held only briefly, in frameworks whose peak is at the loss or in a layer but not at both."""

import numpy as np

from pipeline.search.chain import Chain, Floats
from pipeline.search.layout_costs import CostTerm


def keep_transients_apart(
    terms: Floats, chain: Chain, prefetched_bytes: Floats, first_gradients: Floats
) -> None:
    """A rank's memory counts its largest workspace beside its largest working set. Here they become one.

    `prefetched_bytes` are a layer's weights, which arrive while the head runs. `first_gradients` is 1 for the
    layouts whose one backward pass allocates the gradients only as it frees the loss and the activations.
    """
    terms[..., CostTerm.WORKING_BYTES] += terms[..., CostTerm.WORKSPACE_BYTES]
    terms[..., CostTerm.WORKSPACE_BYTES] = 0
    head, embedding = chain.first("head"), chain.first("embedding")
    if head is None or embedding is None:
        return
    working = terms[..., CostTerm.WORKING_BYTES]
    working[:, head] += prefetched_bytes
    # The embedding's gradient is made last, when the activations of that micro-batch are gone.
    counts = np.array([kind.count for kind in chain.kinds])
    dropped = terms[..., CostTerm.DROPPED_BYTES] * (np.arange(len(counts)) < chain.layer_kinds)
    kept = (terms[..., CostTerm.ACTIVATION_BYTES] - dropped) @ counts
    at_the_end = working[:, embedding].copy()
    working[:, embedding] = np.maximum(at_the_end - kept, 0)
    gradients = terms[..., CostTerm.GRADIENT_BYTES] @ counts
    absent = first_gradients * np.clip(kept + working[:, head] - at_the_end, 0, gradients)
    terms[..., CostTerm.GRADIENT_BYTES] *= (1 - absent / np.maximum(gradients, 1))[:, None]
