"""Render a conversation through the model's chat template, which transformers runs sandboxed."""

import inspect
import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateSyntaxError

from ...kernels.ops import StartupError
from ...sampler.errors import RequestError
from .messages import Chat, Message
from .tokenizer import Tokenizer

FIXED_DATE = "2025-01-01"  # the real date would be a hidden input

# transformers lets only plain data into its sandbox, so a macro stands in for its clock.
_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for old, new in date_parts %}{% set date.text = date.text.replace(old, new) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
_DIRECTIVES = [*(f"%{letter}" for letter in "aAbBdDeFHIjmMpSTyY"), "%-d", "%-m"]


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    tokenizer: Tokenizer

    @classmethod
    def load(
        cls,
        tokenizer: Tokenizer | None,
        chosen: str | None,
        tool_call_parser: str = "auto",
        reasoning_parser: str | None = None,
    ) -> Self | None:
        """`chosen` is a file or a template's text. None if there is no template at all."""
        if tokenizer is None:
            if chosen is not None:
                raise StartupError("chat_template needs a tokenizer, and this model has none")
            return None
        if chosen is None:
            stored = tokenizer.pretrained.chat_template
            source = stored.get("default") if isinstance(stored, dict) else stored
            if not isinstance(source, str | None):
                raise StartupError("the model's chat template is not text; see --chat-template")
            return cls(source.removeprefix("\ufeff"), tokenizer) if source else None
        template = cls(chosen if is_template(chosen) else _read(chosen), tokenizer)
        try:
            template.render(Chat.checked(messages=[{"role": "user", "content": "Hello"}]))
        except RequestError as error:
            if isinstance(error.__cause__, TemplateSyntaxError):
                raise StartupError(
                    f"chat_template is not valid Jinja: {error.__cause__}"
                ) from error
        return template

    def render(self, chat: Chat) -> str:
        if chat.add_generation_prompt and chat.continue_final_message:
            raise RequestError("continue_final_message", "rules out add_generation_prompt")
        prompted = chat.add_generation_prompt
        variables = self._variables(chat)
        try:
            text: str = self.tokenizer.pretrained.apply_chat_template(
                [self._entry(message) for message in chat.messages],
                chat_template=_CLOCK * ("strftime_now" in self.source) + self.source,
                add_generation_prompt=not chat.continue_final_message
                if prompted is None
                else prompted,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError("messages", f"the chat template refused them: {error}") from error
        return text

    def _entry(self, message: Message) -> dict[str, str]:
        # Few templates know OpenAI's newer name for the system role.
        renamed = message.role == "developer" and "developer" not in self.source
        text = "\n".join(part.text for part in message.content)
        entry = {"role": "system" if renamed else message.role, "content": text}
        return entry if message.name is None else {**entry, "name": message.name}

    def _variables(self, chat: Chat) -> dict[str, Any]:
        # These travel as keywords, so none may be taken for an argument, least of all a template.
        arguments = inspect.signature(self.tokenizer.pretrained.apply_chat_template).parameters
        reserved = {*arguments, "self", "messages", "conversations", "date_parts"}
        given = {name: v for name, v in chat.chat_template_kwargs.items() if v is not None}
        known = {*re.findall(r"\w+", self.source), "today"}
        for name in given:
            if name in reserved:
                raise RequestError("chat_template_kwargs", f"cannot set {name}")
            if name not in known:
                raise RequestError("chat_template_kwargs", f"the template does not use {name}")
        try:
            today = date.fromisoformat(given.get("today", FIXED_DATE))
        except (TypeError, ValueError):
            raise RequestError(
                "chat_template_kwargs", f"today must look like {FIXED_DATE}"
            ) from None
        parts = [[directive, today.strftime(directive)] for directive in _DIRECTIVES]
        return {**given, "date_parts": parts}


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
