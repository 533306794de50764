"""Anchors against documents: the contrastive loss of a step, and retrieval metrics over a whole set.

`documents` is [examples, most documents, width], each example's positive first. An id of 0 marks a place with none.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

ANCHORS_AT_A_TIME = {"cpu": 128, "gpu": 4096}
"""So that the scores held grow with the batch, and not with its square."""
DEPTH = 10


def contrastive_losses(anchors: Tensor, documents: Tensor, ids: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Each anchor's cross-entropy over all documents, and whether its positive has the highest score."""
    candidates, absent = documents.flatten(0, 1), ids.flatten() == 0
    positives = torch.arange(len(anchors), device=anchors.device) * documents.shape[1]

    def score(some: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        scores = (some @ candidates.T * scale).masked_fill(absent, -torch.inf)
        return F.cross_entropy(scores, right, reduction="none"), scores.argmax(1) == right

    size = _chunk_size(anchors)
    if len(anchors) <= size:
        return score(anchors, positives)
    chunks = zip(anchors.split(size), positives.split(size), strict=True)
    losses, is_right = zip(*(checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks), strict=True)
    return torch.cat(losses), torch.cat(is_right)


def retrieval_metrics(anchors: Tensor, anchor_ids: Tensor, documents: Tensor, ids: Tensor) -> dict[str, float]:
    """Each distinct anchor searches all distinct documents. The positives of all its rows are relevant."""
    queries, query_of_row = _distinct(anchors, anchor_ids)
    corpus, document_of_place = _distinct(documents.flatten(0, 1), ids.flatten())
    if (ids == 0).any():  # the first of the sorted ids
        corpus, document_of_place = corpus[1:], document_of_place - 1
    relevant = (query_of_row * len(corpus) + document_of_place.view(ids.shape)[:, 0].cpu()).unique()
    counts = (relevant // len(corpus)).bincount()
    depth = min(DEPTH, len(corpus))
    found = torch.cat([(some @ corpus.T).topk(depth).indices for some in queries.split(_chunk_size(queries))]).cpu()
    hits = torch.isin(torch.arange(len(queries))[:, None] * len(corpus) + found, relevant).double()
    ranks = torch.arange(1, depth + 1).double()
    gains = 1 / (ranks + 1).log2()
    figures = {
        "recall_at_1": hits[:, 0] / counts,
        f"recall_at_{DEPTH}": hits.sum(1) / counts,
        f"mrr_at_{DEPTH}": (hits / ranks).amax(1),
        f"ndcg_at_{DEPTH}": hits @ gains / gains.cumsum(0)[counts.clamp(max=depth) - 1],
    }
    return {name: float(values.mean()) for name, values in figures.items()}


def _distinct(vectors: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The first vector of each id, in the order of the ids; and which of those each one given is."""
    distinct, numbers = ids.cpu().unique(return_inverse=True)
    firsts = torch.zeros_like(distinct).scatter_reduce(0, numbers, torch.arange(len(ids)), "amin", include_self=False)
    return vectors[firsts.to(vectors.device)], numbers


def _chunk_size(vectors: Tensor) -> int:
    return ANCHORS_AT_A_TIME["cpu" if vectors.device.type == "cpu" else "gpu"]
