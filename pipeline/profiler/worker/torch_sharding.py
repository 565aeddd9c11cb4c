# mypy: allow-subclassing-any
"""Tensor, sequence and expert parallelism for plain torch modules, with Megatron's pattern of traffic.

DTensor would do the same sums with seven all-reduces a layer in place of four, and misleads torch's FLOP
counter. Hidden states are [batch, sequence, width].
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch


class _Exchange(torch.autograd.Function):
    """One collective on the way forward, and its adjoint on the way back."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, there: Callable[[Any], Any], back: Callable[[Any], Any]) -> Any:
        ctx.back = back
        return there(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None, None]:
        return ctx.back(gradient), None, None


def _unchanged(tensor: Any) -> Any:
    return tensor.view_as(tensor)


class TensorGroup(NamedTuple):
    group: Any = None
    size: int = 1
    rank: int = 0
    sp: bool = False

    def share(self, size: int) -> int:
        return -(-size // self.size)

    def local_tokens(self, tokens: int) -> int:
        return tokens // self.size if self.sp else tokens

    def enter(self, hidden: Any) -> Any:
        """In front of matrices that are cut by columns."""
        if self.size == 1:
            return hidden
        return _Exchange.apply(
            hidden, *((self._gather, self._scatter) if self.sp else (_unchanged, self._sum))
        )

    def leave(self, hidden: Any) -> Any:
        """Behind matrices that are cut by rows."""
        if self.size == 1:
            return hidden
        return _Exchange.apply(
            hidden, *((self._scatter, self._gather) if self.sp else (self._sum, _unchanged))
        )

    def _sum(self, tensor: Any) -> Any:
        total = tensor.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total, group=self.group)
        return total

    def _gather(self, part: Any) -> Any:
        part = part.transpose(0, 1).contiguous()
        whole = part.new_empty((len(part) * self.size, *part.shape[1:]))
        torch.distributed.all_gather_into_tensor(whole, part, group=self.group)
        return whole.transpose(0, 1).contiguous()

    def _scatter(self, whole: Any) -> Any:
        whole = whole.transpose(0, 1).contiguous()
        part = whole.new_empty((len(whole) // self.size, *whole.shape[1:]))
        torch.distributed.reduce_scatter_tensor(part, whole, group=self.group)
        return part.transpose(0, 1).contiguous()


class Sharded(torch.nn.Module):
    """Wraps attention or an MLP that was built with this rank's share of the heads or the width."""

    def __init__(self, inner: Any, tensor: TensorGroup) -> None:
        super().__init__()
        self.inner, self.tensor = inner, tensor

    def forward(self, hidden_states: Any, **kwargs: Any) -> Any:
        output = self.inner(self.tensor.enter(hidden_states), **kwargs)
        if isinstance(output, tuple):
            return self.tensor.leave(output[0]), None
        return self.tensor.leave(output)


class EvenExperts(torch.nn.Module):
    """Wraps this rank's experts, and deals the tokens out to all experts in turn.

    A random router would load them unevenly by chance. Its weights still scale the outputs, so it gets its
    gradient. The search applies any imbalance afterwards.
    """

    def __init__(self, local: Any, local_count: int, group: Any, ep: int) -> None:
        super().__init__()
        self.local, self.local_count, self.group, self.ep = local, local_count, group, ep

    def forward(self, tokens: Any, chosen: Any, weights: Any) -> Any:
        slots = torch.arange(chosen.numel(), device=tokens.device)
        if self.ep == 1:
            return self.local(tokens, (slots % self.local_count).view_as(chosen), weights)
        # Slot i goes to rank i mod ep.
        sent = [len(range(rank, len(slots), self.ep)) for rank in range(self.ep)]
        received = [sent[torch.distributed.get_rank(self.group)]] * self.ep
        order = torch.argsort(slots % self.ep, stable=True)
        rows = self._deal(tokens[order // chosen.shape[-1]], sent, received)
        row_weights = self._deal(weights.reshape(-1, 1)[order], sent, received)
        experts = torch.arange(len(rows), device=tokens.device).unsqueeze(1) % self.local_count
        rows = self._deal(self.local(rows, experts, row_weights), received, sent)
        return rows[torch.argsort(order)].view(*chosen.shape, -1).sum(dim=1)

    def _deal(self, rows: Any, sent: list[int], received: list[int]) -> Any:
        def exchange(tensor: Any, out_rows: list[int], in_rows: list[int]) -> Any:
            result = tensor.new_empty((sum(in_rows), *tensor.shape[1:]))
            torch.distributed.all_to_all_single(
                result, tensor.contiguous(), in_rows, out_rows, group=self.group
            )
            return result

        return _Exchange.apply(
            rows, lambda there: exchange(there, sent, received), lambda back: exchange(back, received, sent)
        )


def _own_entries(ids: Any, rows: int, tensor: TensorGroup) -> tuple[Any, Any]:
    """Each id as a row of this rank's part of the vocabulary, and whether it lies in that part."""
    local = ids - tensor.rank * rows
    return local.clamp(0, rows - 1), (local >= 0) & (local < rows)


def sharded_lookup(table: Any, ids: Any, tensor: TensorGroup) -> Any:
    if tensor.size == 1:
        return table(ids)
    rows, own = _own_entries(ids, table.num_embeddings, tensor)
    return tensor.leave(table(rows) * own.unsqueeze(-1))


def sharded_loss(head: Any, hidden: Any, labels: Any, tensor: TensorGroup) -> Any:
    """Each token's cross entropy, in fp32. Only two numbers a token cross the link, not the logits."""
    logits = head(tensor.enter(hidden)).float().flatten(0, 1)
    if tensor.size == 1:
        return torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="none")
    rows, own = _own_entries(labels.flatten(), logits.shape[-1], tensor)
    parts = logits.new_zeros((tensor.size, 2, len(logits)))
    parts[tensor.rank, 0] = logits.logsumexp(dim=-1)
    parts[tensor.rank, 1] = logits.gather(-1, rows.unsqueeze(-1)).squeeze(-1) * own
    parts = tensor._replace(sp=False).leave(parts)
    return parts[:, 0].logsumexp(dim=0) - parts[:, 1].sum(dim=0)
