"""Packs a padded batch into one sequence of the tokens that its loss depends on.

Rows that share a prefix, such as a system prompt or one question, have that prefix computed once:
under causal attention it is the same in each. Attention alone sees every row whole, in *slots* of its own.
"""

from dataclasses import dataclass

import numpy as np
import torch

from trainer.datasets.rows import IGNORED
from trainer.internals.torch import Bounds


@dataclass(frozen=True)
class RowSpan:
    """The range of attention slots that one packed row takes."""

    start: int
    end: int
    shared: int  # so many of the first belong to tokens that an earlier row computes


@dataclass(frozen=True)
class PackedBatch:
    """A batch packed into one sequence without padding, with the indices that keep its rows apart."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor
    spans: list[RowSpan]
    token_of_slot: torch.Tensor
    slot_of_token: torch.Tensor
    predictors: torch.Tensor
    """The token that predicts each of `targets`."""
    targets: torch.Tensor
    """The labels, row by row."""
    places: torch.Tensor
    """Where in the flattened `labels[:, 1:]` each target stands. Those that are padding have no place."""
    bounds: Bounds | None = None
    """For one call on all rows: a row's queries are its own tokens, and the padding is a last row."""
    token_of_key: torch.Tensor | None = None
    """Each row's keys, one row after the other. None if no prefix is shared, so that they are the tokens."""


def pack(
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    labels: torch.Tensor,
    multiple: int,
    row_multiple: int,
    device: torch.device | None = None,
) -> PackedBatch:
    """Packs the rows. Tokens and targets are padded to a `multiple`, and slots to a `row_multiple`.

    The result is on `device`, or else where the rows are. Rows on the host need no wait for a GPU.
    """
    device = device or input_ids.device
    ids, mask, labelled = torch.stack([input_ids, attention_mask, labels]).cpu().numpy()
    wanted = labelled[:, 1:] != IGNORED
    columns = [_needed(*row) for row in zip(mask, wanted, strict=True)]
    rows = [np.stack([row[at], at], axis=1) for row, at in zip(ids, columns, strict=True)]

    token_at = np.zeros_like(wanted, dtype=np.int64)
    spans, own, keys, token_of_slot, slot_of_token = [], [], [], [], []
    earlier, tokens, count, start = rows[0][:0], np.arange(0), 0, 0
    for row in sorted(range(len(rows)), key=lambda row: rows[row].tobytes()):
        shared, length = _common_length(earlier, rows[row]), len(rows[row])
        tokens = np.concatenate([tokens[:shared], np.arange(count, count + length - shared)])
        token_at[row, columns[row]] = tokens
        earlier = rows[row]
        if shared < length:
            own.append(rows[row][shared:])
            keys.append(tokens)
            slot_of_token.append(np.arange(start + shared, start + length))
            token_of_slot.append(_padded(tokens, row_multiple))
            spans.append(RowSpan(start, start + len(token_of_slot[-1]), shared))
            count, start = count + length - shared, spans[-1].end

    def tensor(values: np.ndarray) -> torch.Tensor:
        host = torch.from_numpy(values)
        return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)

    sequence = np.concatenate(own)
    if padding := -count % multiple:
        own.append(np.zeros(padding))
        keys.append(np.arange(count, count + padding))
    ends = [tensor(np.cumsum([0, *map(len, side)], dtype=np.int32)) for side in (own, keys)]
    return PackedBatch(
        input_ids=tensor(_padded(sequence[:, 0], multiple))[None],
        position_ids=tensor(_padded(sequence[:, 1], multiple))[None],
        spans=spans,
        token_of_slot=tensor(np.concatenate(token_of_slot)),
        slot_of_token=tensor(_padded(np.concatenate(slot_of_token), multiple)),
        predictors=tensor(_padded(token_at[wanted], multiple)),
        targets=tensor(_padded(labelled[:, 1:][wanted], multiple)),
        places=tensor(np.flatnonzero(wanted)),
        bounds=(ends[0], ends[1], max(map(len, own)), max(map(len, keys))),
        token_of_key=tensor(np.concatenate(keys)) if any(span.shared for span in spans) else None,
    )


def _needed(mask: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Returns the columns of a row's tokens, up to the last that predicts a label: at least one."""
    real = np.flatnonzero(mask[:-1])
    return np.extract(real <= np.flatnonzero(wanted).max(initial=real[0]), real)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.flatnonzero((first[:length] != second[:length]).any(axis=1)).min(initial=length))


def _padded(values: np.ndarray, multiple: int) -> np.ndarray:
    """Pads with zeros, which are a valid token, position and index. Nothing depends on what they give."""
    return np.pad(values, (0, -len(values) % multiple if len(values) else multiple))
