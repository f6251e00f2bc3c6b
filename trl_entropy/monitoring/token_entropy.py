"""Sums entropy by token id and by position over a span of steps. Each rank stores two numbers per token id."""

from functools import cache

import numpy as np

from ..data.flat_tokens import FlatTokenBatch
from ..distributed import DataParallelGroup
from .metrics import TokenStatistics
from .records import Decoder
from .runlog import POSITION_EDGES, Record

TOP_TOKEN_COUNT = 32


class TokenEntropyTracker:
    """Produces the run log's `tokens` records."""

    def __init__(self, group: DataParallelGroup, decode: Decoder) -> None:
        self._group = group
        self._decode_token = cache(lambda token_id: decode([token_id]))
        self._reset_span()

    def _reset_span(self) -> None:
        self._first_step: int | None = None
        self._by_id = np.zeros((2, 0))  # token counts and entropy sums of this rank
        self._by_position = np.zeros((2, len(POSITION_EDGES)))  # token counts and entropy sums of all ranks

    def _grow_id_table(self, size: int) -> None:
        if size > self._by_id.shape[1]:
            self._by_id = np.concatenate([self._by_id, np.zeros((2, size - self._by_id.shape[1]))], axis=1)

    def add_tokens(self, step: int, tokens: FlatTokenBatch, statistics: TokenStatistics) -> None:
        """Add this rank's `tokens` and the all-reduced `statistics` of `step` to the current span."""
        self._first_step = self._first_step or step
        is_counted = tokens.is_fresh & np.isfinite(tokens.entropy)
        ids = tokens.ids[is_counted]
        counts = np.bincount(ids)
        self._grow_id_table(len(counts))
        self._by_id[0, : len(counts)] += counts
        self._by_id[1, : len(counts)] += np.bincount(ids, tokens.entropy[is_counted])
        self._by_position += [statistics.position_counts, statistics.position_entropy]

    def flush_records(self) -> list[Record]:
        """End the span in two collectives, and return its `tokens` record, or no record if it has no tokens."""
        self._grow_id_table(max(self._group.gather(self._by_id.shape[1])))
        records = [self._reduce_to_record()] if self._by_id.size else []
        self._reset_span()
        return records

    def _reduce_to_record(self) -> Record:
        counts, totals = self._group.sum(self._by_id)
        seen_ids = counts.nonzero()[0]
        top_ids = seen_ids[np.argsort(-totals[seen_ids], kind="stable")[:TOP_TOKEN_COUNT]]
        positions = self._by_position[:, : self._by_position[0].nonzero()[0][-1] + 1]
        entries = zip(top_ids.tolist(), counts[top_ids].tolist(), totals[top_ids].tolist(), strict=True)
        return {
            "kind": "tokens",
            "first_step": self._first_step,
            "count": int(counts.sum()),
            "entropy": round(float(totals.sum()), 4),
            "top": [[self._decode_token(token_id), int(count), round(total, 4)] for token_id, count, total in entries],
            "positions": [[int(count), round(total, 4)] for count, total in positions.T.tolist()],
        }
