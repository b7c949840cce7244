"""Keep each slot's tokens, and fold the settled ones into its counts, hash and top-p."""

from ...batch import NO_SLOT, PENDING
from ...slots import SEEN, History, Rows, Settings
from ..arithmetic import i64, mix, u64
from ..jit import Array, Scalar, helper, kernel


@kernel
def exchange_tokens(
    known: Array, last_draw: Array, tokens: Array, slots: Array, positions: Array, out: Array
) -> None:
    for row, slot in enumerate(slots):
        out[row] = last_draw[slot] if tokens[row] == PENDING else tokens[row]
        if slot != NO_SLOT:
            known[slot, positions[row]] = out[row]


@helper
def context_at(history: History[Array], slot: int, length: int) -> Scalar:
    """The hash of the slot's first `length` tokens."""
    committed = history.committed[slot]
    context = u64(history.context[slot] if committed else 0)
    for position in range(committed, length):
        context += mix(position, history.tokens[slot, position])
    return i64(context)


@helper
def top_p_at(settings: Settings[Array], history: History[Array], slot: int, length: int) -> Scalar:
    """The top-p that follows the slot's first `length` tokens."""
    committed = history.committed[slot]
    top_p = history.top_p[slot] if committed else settings.top_p[slot]
    for position in range(max(committed, settings.prompt_length[slot]), length):
        if history.tokens[slot, position] == settings.top_p_reset[slot]:
            top_p = settings.top_p[slot]
        else:
            top_p = max(top_p * settings.top_p_decay[slot], settings.top_p_min[slot])
    return top_p


@helper
def commit(settings: Settings[Array], history: History[Array], rows: Rows[Array]) -> None:
    for row, slot in enumerate(rows.slot):
        if slot == NO_SLOT or rows.settled[row] == 0:
            continue
        length = max(rows.settled[row], settings.prompt_length[slot])
        if settings.marked[slot]:
            for position in range(history.committed[slot], length):
                token = history.tokens[slot, position]
                if position >= settings.count_from[slot]:
                    history.marks[slot, token] += 1
                else:
                    history.marks[slot, token] |= SEEN
        history.context[slot] = context_at(history, slot, length)
        history.top_p[slot] = top_p_at(settings, history, slot, length)
        history.committed[slot] = max(history.committed[slot], length)
