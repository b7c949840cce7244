"""Turn one choice's tokens into events. However they come in pieces, the events join up alike."""

import codecs
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from itertools import groupby

from ....sampler.params import Sampling
from ...request import Completion, FinishReason, ToolCall
from ..tokenizer import Tokenizer
from .calls import CallReader
from .events import Arguments, CallStart, Event, Reasoning, Text
from .stages import Pieces, Stage, Stages
from .symbols import SPACE, runs, symbols_of


class Parser:
    """Keeps all that it has found. This one is for a reply that is not split, and is all text."""

    def __init__(self) -> None:
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self.reasoning_tokens = 0
        self._pieces: dict[type, list[str]] = {Text: [], Reasoning: []}
        self._made: list[tuple[CallStart, list[str]]] = []  # each call, with its arguments

    def feed(self, output: Completion) -> list[Event]:
        """What the choice's next output adds. One with a finish reason leaves nothing held back."""
        self.finish_reason = output.finish_reason
        self.stop_string = output.stop_string
        return self._keep([Text(output.text)] if output.text else [])

    @property
    def text(self) -> str:
        return "".join(self._pieces[Text])

    @property
    def reasoning(self) -> str | None:
        return "".join(self._pieces[Reasoning]) or None

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(call.id, call.name, "".join(pieces)) for call, pieces in self._made]

    def _keep(self, events: Iterable[Event]) -> list[Event]:
        """Neighbours of one kind become one event."""
        joined: list[Event] = []
        for kind, group in groupby(events, type):
            first, *others = group
            if isinstance(first, CallStart):  # some arguments always come before the next
                self._pieces[Arguments] = []
                self._made.append((first, self._pieces[Arguments]))
                joined.append(first)
            else:
                text = first.text + "".join(e.text for e in others if not isinstance(e, CallStart))
                self._pieces[kind].append(text)
                joined.append(replace(first, text=text) if others else first)
        return joined


class _Prose:
    """Decodes reasoning or text. White space at its end waits, since it may belong to a marker."""

    def __init__(self, trims_start: bool, trims_end: bool) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._at_start = trims_start
        self._trims_end = trims_end
        self.waiting: list[str] = []

    def add(self, data: bytes, last: bool = False) -> str:
        text = self._decoder.decode(data, last)
        if self._at_start:
            text = text.lstrip(SPACE)
            self._at_start = not text
        settled = text.rstrip(SPACE) if self._trims_end else text
        if not settled:
            self.waiting.append(text)
            return ""
        before = "".join(self.waiting)
        self.waiting = [text[len(settled) :]]
        return before + settled


class SplitParser(Parser):
    """Follows the stages that the engine followed."""

    def __init__(
        self,
        stages: Stages,
        tokenizer: Tokenizer,
        sampling: Sampling,
        eos_ids: Collection[int],
        open_calls: Callable[[Stage, Completion], CallReader],
    ) -> None:
        super().__init__()
        self._place = stages.start()
        self._tokenizer = tokenizer
        self._sampling = sampling
        self._unshown = set() if sampling.ignore_eos else {*eos_ids, *sampling.end_token_ids}
        if not sampling.include_stop_str_in_output:
            self._unshown.update(sampling.stop_token_ids)
        self._open_calls = open_calls
        self._calls: CallReader | None = None
        may_call = any(stage.kind == "calls" for stage in stages.named.values())
        self._reasoning = _Prose(trims_start=True, trims_end=True)
        self._text = _Prose(trims_start=False, trims_end=may_call)

    def feed(self, output: Completion) -> list[Event]:
        tokens = output.token_ids
        if output.finish_reason == "stop" and tokens and tokens[-1] in self._unshown:
            tokens = tokens[:-1]
        events: list[Event] = []
        for token in tokens:
            before = self._place.stage
            events += self._read(symbols_of(token, self._tokenizer), output)
            self.reasoning_tokens += "reasoning" in (before.kind, self._place.stage.kind)
        if output.finish_reason is not None:
            events += self._read("", output, last=True)
            events += self._finish(output.finish_reason)
        return self._keep(event for event in events if isinstance(event, CallStart) or event.text)

    def _read(self, symbols: str, output: Completion, last: bool = False) -> list[Event]:
        pieces: Pieces = []
        self._place = self._place.read(symbols, pieces, last)
        events: list[Event] = []
        for stage, text in pieces:
            if stage.kind == "reasoning":
                events.append(Reasoning(self._reasoning.add(self._bytes(text))))
                continue
            events.append(Reasoning(self._reasoning.add(b"", last=True)))
            if stage.kind == "text":
                events.append(Text(self._text.add(self._bytes(text))))
            elif stage.kind == "calls":
                if self._calls is None:
                    events.append(Text(self._text.add(b"", last=True)))
                    self._calls = self._open_calls(stage, output)
                events += self._calls.read(text)
            elif stage.kind == "stop" and text:
                self.stop_string = self._bytes(text, special=True).decode()
                if self._sampling.include_stop_str_in_output:
                    events.append(Text(self._text.add(self.stop_string.encode())))
        return events

    def _finish(self, reason: FinishReason) -> list[Event]:
        if self._calls is not None:
            done = reason == "stop" and self._calls.complete
            self.finish_reason = "tool_calls" if done else "length"
            return []
        self.finish_reason = "stop" if self._place.stopped else reason
        rest = self._text.add(b"", last=True) + "".join(self._text.waiting)
        return [Reasoning(self._reasoning.add(b"", last=True)), Text(rest)]

    def _bytes(self, symbols: str, special: bool = False) -> bytes:
        skip = self._sampling.skip_special_tokens and not special
        piece = self._tokenizer.piece
        return b"".join(piece(run, skip) if isinstance(run, int) else run for run in runs(symbols))
