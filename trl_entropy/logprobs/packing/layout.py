"""The layout of sequences in a model input: packed with each shared prefix once, or right-padded."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..data import TokenSequence, to_device
from .segments import Segment


@dataclass
class Layout:
    """A model input on the host. A pack has a batch size of 1."""

    input_ids: np.ndarray  # (batch, length)
    multiplicity: np.ndarray  # (batch, length): how many sequences share each token; 0 for padding
    logit_indices: np.ndarray  # (target tokens,) in sequence order: the flat index whose output predicts each
    max_length: int  # of a sequence
    segments: list[Segment] | None = None  # None for a padded batch

    def build_model_inputs(self, device: torch.device) -> dict[str, Tensor]:
        inputs = {"input_ids": self.input_ids, "attention_mask": self.multiplicity}
        if self.segments:
            # Without a mask, transformers would treat each jump in the positions as the start of another sequence.
            inputs["attention_mask"] = np.ones_like(self.multiplicity)
            inputs["position_ids"] = np.concatenate([segment.position_ids for segment in self.segments])[None]
        return dict(zip(inputs, to_device(np.stack(list(inputs.values())), device), strict=True))

    def select_outputs(self, outputs: Tensor) -> Tensor:
        """Index `(batch, length, width)` outputs by `logit_indices`, skipping prompt tuning's virtual tokens."""
        outputs = outputs[:, -self.input_ids.shape[1] :]
        return outputs.reshape(-1, outputs.size(-1)).index_select(0, to_device(self.logit_indices, outputs.device))


def get_common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the longest common prefix of `first` and `second`."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _get_input_tokens(sequence: TokenSequence, keep_all_tokens: bool) -> np.ndarray:
    """Return the tokens before the last target of `sequence`, or all of them with `keep_all_tokens`."""
    if not keep_all_tokens and not len(sequence.target_indices):
        return sequence.prompt[:0]
    return np.concatenate(
        [sequence.prompt, sequence.completion[: None if keep_all_tokens else sequence.target_indices[-1]]]
    )


def pack_sequences(sequences: list[TokenSequence], keep_all_tokens: bool = False, multiple: int = 1) -> Layout:
    """Lay out the prefix tree of `sequences` as one sequence, padded to a `multiple` by a segment of its own.

    In sorted order, each sequence adds only the tokens after its common prefix with the previous one. That prefix may
    be a system prompt, a prompt, or a prompt and the start of a completion.
    """
    inputs = [_get_input_tokens(sequence, keep_all_tokens) for sequence in sequences]
    if not any(map(len, inputs)):  # the model must still run, for its collectives
        inputs[0] = sequences[0].prompt[:2]
    empty = np.empty(0, dtype=np.int64)
    ids, segments, length = [], [], 0
    pack_indices = [empty] * len(sequences)
    previous_tokens = previous_indices = empty
    # Big-endian bytes sort as the ids do.
    for index in sorted(range(len(sequences)), key=lambda index: inputs[index].astype(">i4").tobytes()):
        tokens = inputs[index]
        shared_count = get_common_prefix_length(previous_tokens, tokens)
        segment = Segment(range(length, length + len(tokens) - shared_count), previous_indices[:shared_count])
        if segment.tokens:
            segments.append(segment)
            ids.append(tokens[shared_count:])
        pack_indices[index] = previous_indices = segment.key_indices
        previous_tokens, length = tokens, segment.tokens.stop
    if padding := -length % multiple:
        segments.append(Segment(range(length, length + padding), empty, is_padding=True))
        ids.append(np.full(padding, ids[0][0]))
    multiplicity = np.bincount(np.concatenate(pack_indices), minlength=length + padding)
    logit_indices = [
        indices[len(x.prompt) + x.target_indices - 1] for x, indices in zip(sequences, pack_indices, strict=True)
    ]
    input_ids = np.concatenate(ids, dtype=np.int64)
    return Layout(input_ids[None], multiplicity[None], np.concatenate(logit_indices), max(map(len, inputs)), segments)


def pad_sequences(sequences: list[TokenSequence], pad_id: int, multiple: int = 1) -> Layout:
    """Right-pad `sequences` to a `multiple`, so that any causal model sees the context that it saw in generation."""
    lengths = np.array([len(x.prompt) + len(x.completion) for x in sequences])
    width = int(lengths.max() + -lengths.max() % multiple)
    mask = np.arange(width) < lengths[:, None]
    input_ids = np.full(mask.shape, pad_id, dtype=np.int64)
    input_ids[mask] = np.concatenate([part for x in sequences for part in (x.prompt, x.completion)])
    logit_indices = [index * width + len(x.prompt) + x.target_indices - 1 for index, x in enumerate(sequences)]
    return Layout(input_ids, mask.astype(np.int64), np.concatenate(logit_indices), width)
