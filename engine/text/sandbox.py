"""Run a chat template, which transformers does sandboxed, with no hidden input."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from ...sampler.errors import RequestError
from .searches import with_breaks
from .tokenizer import Tokenizer

FIXED_DATE = "2025-01-01"  # the real date would be a hidden input

# transformers lets only plain data into its sandbox, so a macro stands in for its clock.
_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for old, new in date_parts %}{% set date.text = date.text.replace(old, new) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
_NUMERIC_DIRECTIVES = [*(f"%{letter}" for letter in "dDeFHIjmMSTyY"), "%-d", "%-m"]
# strftime would give these in the language of the process's locale.
_DAYS = "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"
_MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July"),
    *("August", "September", "October", "November", "December"),
)

Entries = list[dict[str, Any]]


@dataclass(frozen=True)
class Sandbox:
    source: str
    tokenizer: Tokenizer

    def run(
        self,
        messages: Entries,
        tools: Entries | None = None,
        variables: Mapping[str, Any] | None = None,
        prompted: bool = True,
        continued: bool = False,
    ) -> str:
        given = dict(variables or {})
        given["date_parts"] = _date_parts(given.get("today", FIXED_DATE))
        try:
            text: str = self.tokenizer.pretrained.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=self._program,
                add_generation_prompt=prompted,
                continue_final_message=continued,
                tokenize=False,
                **given,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError("messages", f"the chat template refused them: {error}") from error
        return text

    def attempt(self, messages: Entries, tools: Entries | None = None, **options: Any) -> str:
        """Like `run`, but a refusal gives no text."""
        try:
            return self.run(messages, tools, **options)
        except RequestError:
            return ""

    def check_variable(self, name: str) -> None:
        if name in self._reserved:
            raise RequestError("chat_template_kwargs", f"cannot set {name}")
        if name not in self.words and name != "today":
            raise RequestError("chat_template_kwargs", f"the template does not use {name}")

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", self.source))

    @cached_property
    def _program(self) -> str:
        return _CLOCK * ("strftime_now" in self.source) + with_breaks(self.source)

    @cached_property
    def _reserved(self) -> frozenset[str]:
        # Variables travel as keywords, so none may be taken for an argument, such as a template.
        arguments = inspect.signature(self.tokenizer.pretrained.apply_chat_template).parameters
        return frozenset({*arguments, "self", "messages", "conversations", "date_parts"})


def _date_parts(given: Any) -> list[list[str]]:
    try:
        today = date.fromisoformat(given)
    except (TypeError, ValueError):
        raise RequestError("chat_template_kwargs", f"today must look like {FIXED_DATE}") from None
    day = _DAYS[today.weekday()]
    month = _MONTHS[today.month - 1]
    names = [["%a", day[:3]], ["%A", day], ["%b", month[:3]], ["%B", month], ["%p", "AM"]]
    return names + [[directive, today.strftime(directive)] for directive in _NUMERIC_DIRECTIVES]
