"""Render a conversation through the model's chat template, and lose none of its text."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateSyntaxError

from ...kernels.ops import StartupError
from ...sampler.errors import RequestError
from .history import Folding, Layout, Said, said_in
from .messages import EFFORTS, Chat, Effort
from .parsers.symbols import Alphabet
from .probes import SWITCHES, Content, ThinkingHabits, ToolHabits, hoists_system, turn_end
from .sandbox import Entries, Sandbox
from .tokenizer import Tokenizer

_MARK = "9041{:07}7723"  # stands for a message's text; digits come through any filter
_MARKS = re.compile(r"9041(\d{7})7723")


@dataclass(frozen=True)
class ChatTemplate:
    sandbox: Sandbox
    layout: Layout
    thinking: ThinkingHabits
    turn_end: tuple[int, ...]
    hoists_system: bool
    always_split: bool  # reasoning from the answer, in a plain chat too

    @classmethod
    def load(
        cls,
        tokenizer: Tokenizer | None,
        chosen: str | None,
        tool_call_parser: str = "auto",
        reasoning_parser: str | None = None,
    ) -> Self | None:
        """`chosen` is a file or a template's text. None if there is no template at all."""
        if tokenizer is None and chosen is not None:
            raise StartupError("chat_template needs a tokenizer, and this model has none")
        if tokenizer is None or (sandbox := _sandbox(tokenizer, chosen)) is None:
            if tool_call_parser != "auto" or reasoning_parser is not None:
                option = "reasoning_parser" if tool_call_parser == "auto" else "tool_call_parser"
                raise StartupError(f"{option} needs a chat template; see --chat-template")
            return None
        content = Content.probe(sandbox)
        tools = ToolHabits.probe(sandbox, content, tool_call_parser)
        always_split = reasoning_parser is not None
        style = "auto" if reasoning_parser is None else reasoning_parser
        thinking = ThinkingHabits.probe(sandbox, content, style, tools.syntax)
        layout = Layout(content, tools, knows_developer="developer" in sandbox.source)
        ends = turn_end(sandbox, content)
        return cls(sandbox, layout, thinking, ends, hoists_system(sandbox, content), always_split)

    @property
    def source(self) -> str:
        return self.sandbox.source

    @property
    def tokenizer(self) -> Tokenizer:
        return self.sandbox.tokenizer

    @cached_property
    def alphabet(self) -> Alphabet:
        return Alphabet(self.tokenizer)

    def splits(self, chat: Chat) -> bool:
        """Whether the reply is split into reasoning, text and calls, even if no route asks."""
        return self.always_split or not chat.is_plain

    def render(self, chat: Chat, split: bool = False) -> str:
        if chat.add_generation_prompt and chat.continue_final_message:
            raise RequestError("continue_final_message", "rules out add_generation_prompt")
        split = split or self.splits(chat)
        prompted = chat.add_generation_prompt
        run = partial(
            self.sandbox.run,
            variables=self._variables(chat, split),
            prompted=not chat.continue_final_message if prompted is None else prompted,
            continued=chat.continue_final_message,
        )
        said = said_in(chat)
        tools = [tool.shown for tool in chat.tools]
        refusals = []
        for folding in Folding:
            if folding is Folding.NONE and split and self.hoists_system:
                continue
            try:
                return self._whole(run, said, tools, folding)
            except RequestError as refusal:
                refusals.append(refusal)
            if not (tools or any(each.role in ("system", "developer") for each in said)):
                break
        raise refusals[-1]

    def _whole(
        self, run: Callable[..., str], said: list[Said], tools: Entries, folding: Folding
    ) -> str:
        """Templates trim and quote texts, so marks in their place show whether each is there.

        Text beside a call is exempt: some templates drop it as they drop reasoning.
        """
        layout = self.layout
        instructions = layout.instructions(tools)
        tools = [] if instructions else tools
        text = run(layout.entries(said, instructions, folding), tools)
        needed = {index for index, each in enumerate(said) if each.text.strip() and not each.calls}
        marked = [
            replace(each, text=_MARK.format(index) if each.text else "")
            for index, each in enumerate(said)
        ]
        if instructions:
            needed.add(len(said))
            instructions = _MARK.format(len(said))
        try:
            shown = run(layout.entries(marked, instructions, folding), tools[:1])
        except RequestError:  # it reads the texts, and will not take marks for them
            return text
        if lost := needed - set(map(int, _MARKS.findall(shown))):
            if (index := min(lost)) == len(said):
                raise RequestError("tools", "the chat template leaves no place to describe them")
            problem = f"the chat template leaves out the text of this {said[index].role} message"
            raise RequestError("messages", f"at messages[{index}]: {problem}")
        return text

    def _variables(self, chat: Chat, split: bool) -> dict[str, Any]:
        effort = chat.reasoning_effort if split else None
        variables = {} if effort is None else self._for_effort(effort)
        for name, value in chat.chat_template_kwargs.items():
            unused = name in SWITCHES and name not in self.sandbox.words
            if value is None or (unused and value is False and not self.thinking.unasked):
                continue
            self.sandbox.check_variable(name)
            variables[name] = value
        return variables

    def _for_effort(self, effort: Effort) -> dict[str, Any]:
        """The template's own switch, and the nearest of its own levels: of two, the higher."""
        variables: dict[str, Any] = dict.fromkeys(self.thinking.switches, effort != "none")
        levels = [each for each in self.thinking.efforts if each != "none" or effort == "none"]
        if levels:
            variables["reasoning_effort"] = min(
                reversed(levels), key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort))
            )
        return variables


def _sandbox(tokenizer: Tokenizer, chosen: str | None) -> Sandbox | None:
    if chosen is None:
        stored = tokenizer.pretrained.chat_template
        source = stored.get("default") if isinstance(stored, dict) else stored
        if not isinstance(source, str | None):
            raise StartupError("the model's chat template is not text; see --chat-template")
        return Sandbox(source.removeprefix("\ufeff"), tokenizer) if source else None
    sandbox = Sandbox(chosen if is_template(chosen) else _read(chosen), tokenizer)
    try:
        sandbox.run([{"role": "user", "content": "Hello"}])
    except RequestError as error:
        if isinstance(error.__cause__, TemplateSyntaxError):
            raise StartupError(f"chat_template is not valid Jinja: {error.__cause__}") from error
    return sandbox


def is_template(chosen: str) -> bool:
    """Any other value of `chat_template` is taken for the name of a file, which is then read."""
    return "{{" in chosen or "{%" in chosen


def _read(path: str) -> str:
    try:
        data = Path(path).expanduser().read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(
            f"chat_template is neither a template nor a text file: {error}"
        ) from error
    if "{{" not in text and "{%" not in text:
        raise StartupError(f"chat_template: {path} holds no Jinja template")
    return text.replace("\r\n", "\n")
