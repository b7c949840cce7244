"""The sampler's state on the device, and the three calls that read a slice of logits.

`load` describes the rows, `run` launches the kernels and can be captured in a CUDA graph, and
`fetch` starts the copy back. None of them waits for the device or loops over rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..kernels.ops import NO_SLOT, NO_TOKEN, History, Ints, Ops, Readings, Rows, Settings
from .params import MAX_LOGPROBS, Sampling
from .reading import Reading
from .settings import DTYPES, bias_row, marks_row, slot_settings
from .vocabulary import Vocabulary as Vocabulary

MAX_TOP = MAX_LOGPROBS  # likeliest tokens in a reading


@dataclass(frozen=True, eq=False)
class Fetched:
    """A slice's results on their way to the host."""

    data: Tensor
    top_counts: Ints

    def token(self, row: int) -> int:
        """Like `readings`, only once the device has finished the copy. A failed draw gives 0."""
        return max(int(self.data.numpy()[row, 0]), 0)

    def readings(self) -> list[Reading]:
        data = self.data.numpy()
        tokens, logprobs, raw, places = _views(data, data.view(np.float32))
        tops: list[dict[int, float] | None] = [None] * len(tokens)
        for row in np.flatnonzero(self.top_counts > 0).tolist():
            columns = slice(1, 1 + self.top_counts[row])
            pairs = zip(tokens[row, columns].tolist(), logprobs[row, columns].tolist(), strict=True)
            tops[row] = {id_: lp for id_, lp in pairs if id_ != NO_TOKEN and lp > -np.inf}
        readings = list(
            map(Reading, tokens[:, 0].tolist(), logprobs[:, 0].tolist(), raw.tolist(), tops)
        )
        for row in np.flatnonzero(places).tolist():
            readings[row] = readings[row]._replace(rank=int(places[row]))
        return readings


def tokens_on(device: torch.device, slices: Sequence[Fetched]) -> Tensor:
    """Each row's `token`, at any time: this copy is queued behind those that bring them."""
    copies = [fetched.data.to(device, non_blocking=True) for fetched in slices]
    return torch.cat(copies)[:, 0].clamp(min=0)


def _views(ints: Any, floats: Any) -> Readings[Any]:
    """Readings share one array, seen as both types, so that they come back in one copy."""
    columns = 1 + MAX_TOP
    return Readings(ints[:, :columns], floats[:, columns:-2], floats[:, -2], ints[:, -1])


class Sampler:
    def __init__(
        self,
        ops: Ops,
        vocabulary: Vocabulary,
        slots: int,
        max_length: int,
        max_rows: int,
    ) -> None:
        self._ops = ops
        self._vocabulary = vocabulary
        self.history = History(
            tokens=ops.zeros((slots, max_length), torch.int32),
            last_draw=ops.zeros((slots,), torch.int32),
            bias=ops.zeros((slots, vocabulary.size), torch.float32),
            marks=ops.zeros((slots, vocabulary.size), torch.int32),
            named=ops.zeros((slots, MAX_TOP), torch.int32),
            committed=ops.zeros((slots,), torch.int32),
            context=ops.zeros((slots,), torch.int64),
            top_p=ops.zeros((slots,), torch.float32),
        )
        # Settings are edited on the host, a row of this table for each, and uploaded together.
        self._host_table = np.zeros((len(DTYPES), slots + slots % 2), np.int64)
        self._table = ops.zeros(self._host_table.shape, torch.int64)
        self._host = Settings(*map(np.ndarray.view, self._host_table, DTYPES))
        kinds = (torch.from_numpy(column).dtype for column in self._host)
        self._settings = Settings(*map(Tensor.view, self._table, kinds))
        self._edited = False
        self._rows = ops.zeros((4, max_rows + -max_rows % 4), torch.int32)
        self._mask = ops.zeros((max_rows, -(-vocabulary.size // 32)), torch.int32)
        self._out = ops.zeros((max_rows, 2 * (1 + MAX_TOP) + 2), torch.int32)

    def admit(
        self, slot: int, sampling: Sampling, tokens: Sequence[int], prompt_length: int
    ) -> None:
        """Give a slot to a sequence: a new one, a fork, or one that resumes after preemption.

        Everything is rebuilt from `tokens`, so nothing of the slot's last owner remains.
        """
        size = self._vocabulary.size
        history = self.history
        settings = slot_settings(sampling, prompt_length, size)
        for column, value in zip(self._host, settings, strict=True):
            column[slot] = value
        self._edited = True
        self._upload(np.array(tokens, np.int32), history.tokens[slot, : len(tokens)])
        history.committed[slot].zero_()
        if named := sampling.named_tokens:  # they repeat to fill the row, however many are read
            self._upload(np.resize(np.array(named, np.int32), MAX_TOP), history.named[slot])
        if settings.biased:
            self._upload(bias_row(sampling, size), history.bias[slot])
        if sampling.min_tokens:
            self._upload(marks_row(sampling, self._vocabulary.eos_ids, size), history.marks[slot])
        elif settings.marked:
            history.marks[slot].zero_()

    def load(
        self, slots: Ints, positions: Ints, settled: Ints, masks: dict[int, Ints] | None = None
    ) -> bool:
        """Describe the next rows, and return `run`'s argument `plain`.

        A slot's rows are adjacent and in order. `settled` is how many of its tokens will never be
        taken back; any after those are guesses. `masks` gives rows a bit for each allowed token.
        """
        if self._edited:
            self._upload(self._host_table, self._table)
            self._edited = False
        rows = np.zeros(self._rows.shape, np.int32)
        rows[0] = NO_SLOT
        rows[:3, : len(slots)] = slots, positions, np.minimum(settled, positions + 1)
        rows[2, 1 : len(slots)] *= slots[1:] != slots[:-1]  # only a slot's first row commits
        if masks:
            rows[3, list(masks)] = np.arange(1, len(masks) + 1)
            self._upload(np.stack(list(masks.values())), self._mask[: len(masks)])
        self._upload(rows, self._rows)
        host = self._host
        return not (masks or (host.staged | host.marked | host.biased)[slots].any())

    def slots(self, count: int) -> Tensor:
        """Of the loaded rows, and NO_SLOT for any further ones."""
        return self._rows[0, :count]

    def run(self, logits: Tensor, plain: bool) -> None:
        """Read the loaded rows. Any further rows of `logits` are padding."""
        count = len(logits)
        rows: Rows[Tensor] = Rows._make([*self._rows[:, :count], self._mask[:count]])
        out = _views(self._out, self._out.view(torch.float32))
        drawable = self._vocabulary.drawable
        self._ops.read(logits, self._settings, self.history, rows, out, drawable, plain)

    def likeliest(self, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Still on the device: the last run's likeliest tokens in some rows, and their logprobs."""
        out = _views(self._out, self._out.view(torch.float32))
        return out.tokens[rows, 1 : 1 + count], out.logprobs[rows, 1 : 1 + count]

    def fetch(self, slots: Ints) -> Fetched:
        data = self._out[: len(slots)].to("cpu", non_blocking=True, copy=True)
        return Fetched(data, self._host.logprobs[slots])

    def _upload(self, source: NDArray[Any], target: Tensor) -> None:
        self._ops.upload(torch.from_numpy(source), target)
