"""Render a conversation through the model's chat template, and lose none of its text."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateSyntaxError

from ...kernels.errors import StartupError
from ...sampler.errors import RequestError
from .history import Folding, Layout, Said, said_in
from .messages import EFFORTS, Chat, Effort
from .parsers.symbols import Alphabet
from .presence import check_present, plainly_present
from .probes import SWITCHES, Content, ThinkingHabits, ToolHabits, hoists_system, turn_end
from .sandbox import Entries, Sandbox
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class ChatTemplate:
    sandbox: Sandbox
    layout: Layout
    thinking: ThinkingHabits
    turn_end: tuple[int, ...]
    hoists_system: bool
    always_split: bool  # reasoning from the answer, in a plain chat too
    tool_use: "ChatTemplate | None" = None  # a model may store a second one, for chats with tools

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
        usual = cls(sandbox, layout, thinking, ends, hoists_system(sandbox, content), always_split)
        if chosen is not None or (second := _stored(tokenizer, "tool_use")) is None:
            return usual
        return replace(usual, tool_use=usual._through(second, tool_call_parser))

    def _through(self, sandbox: Sandbox, tool_call_parser: str) -> Self | None:
        """None unless it shows tools, and calls in a known syntax.

        Most such templates fail without tools, so their other habits are taken to be this one's.
        """
        tools = ToolHabits.probe(sandbox, self.layout.content, tool_call_parser)
        if not (tools.shows_tools and tools.shows_calls):
            return None
        layout = Layout(self.layout.content, tools, knows_developer="developer" in sandbox.source)
        return replace(self, sandbox=sandbox, layout=layout)

    def for_chat(self, chat: Chat) -> "ChatTemplate":
        return self.tool_use if chat.tools and self.tool_use else self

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
        may_think = self.thinking.style is not None
        return (
            self.always_split or not chat.is_plain or (may_think and bool(self._foreign_off(chat)))
        )

    def effort(self, chat: Chat) -> Effort | None:
        return "none" if self._foreign_off(chat) else chat.reasoning_effort

    def _foreign_off(self, chat: Chat) -> list[str]:
        """Other templates' switches that ask for no thinking. Clients send them to any model."""
        unused = [name for name in SWITCHES if name not in self.sandbox.words]
        return [name for name in unused if chat.chat_template_kwargs.get(name) is False]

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
        instructions = self.layout.instructions(tools)
        shown = [] if instructions else tools
        entries = self.layout.entries(said, instructions, folding)
        text = run(entries, shown)
        if not plainly_present(entries, text):
            lay_out = partial(self.layout.entries, folding=folding)
            check_present(
                said,
                instructions,
                lambda *marked: run(lay_out(*marked), shown[:1]),
                self.layout.is_reasoning,
            )
        return text

    def _variables(self, chat: Chat, split: bool) -> dict[str, Any]:
        effort = self.effort(chat) if split else None
        variables = {} if effort is None else self._for_effort(effort)
        for name, value in chat.chat_template_kwargs.items():
            if value is not None and name not in self._foreign_off(chat):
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


def _stored(tokenizer: Tokenizer, name: str) -> Sandbox | None:
    stored = tokenizer.pretrained.chat_template
    source = (stored if isinstance(stored, dict) else {"default": stored}).get(name)
    if not isinstance(source, str | None):
        raise StartupError("the model's chat template is not text; see --chat-template")
    return Sandbox(source.removeprefix("\ufeff"), tokenizer) if source else None


def _sandbox(tokenizer: Tokenizer, chosen: str | None) -> Sandbox | None:
    if chosen is None:
        return _stored(tokenizer, "default")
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
