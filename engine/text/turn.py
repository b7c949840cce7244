"""The assistant's next turn: a request whose reply has stages, and the parser that reads them."""

import hashlib
import json
import string
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial

from ...sampler.errors import RequestError
from ...sampler.grammar.formats import Grammar
from ...sampler.grammar.matcher import Grammars
from ...sampler.params import Sampling
from ...sampler.seeds import choice_seed
from ..request import Completion, Request
from .messages import Chat
from .parsers.calls import CallReader
from .parsers.grammar import calls_grammar, trigger, unenforceable
from .parsers.parser import Parser, SplitParser
from .parsers.plan import Opening, Plan, calls_stage
from .parsers.stages import Stage, Stages
from .parsers.symbols import SPACE, runs
from .parsers.syntaxes import Syntax, Thinking
from .template import ChatTemplate
from .tools import Function, NamedTool, callable_tools, demands_call

# Tokens of reasoning, where the template has no levels of effort. Higher ones have no limit.
EFFORT_BUDGETS = {"minimal": 128, "low": 1024, "medium": 8192}

_ID_LETTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9  # Mistral's older templates take no other


@dataclass(frozen=True)
class Turn:
    request: Request
    prompt: str
    chat: Chat
    template: ChatTemplate
    eos_ids: Collection[int]
    stages: Stages | None = None

    @property
    def sampling(self) -> Sampling:
        return self.request.sampling

    @property
    def split(self) -> bool:
        return self.stages is not None

    def parser(self) -> Parser:
        """A new one, for one choice."""
        if self.stages is None:
            return Parser()
        tokenizer = self.template.tokenizer
        return SplitParser(self.stages, tokenizer, self.sampling, self.eos_ids, self._open_calls)

    def in_stages(self, grammars: Grammars | None) -> "Turn":
        """The same, split into reasoning, text and calls. Every grammar is checked here."""
        plan = self._plan(grammars)
        stages = plan.stages(self._opening(plan.thinking), self.sampling.min_tokens)
        for stage in stages.named.values():
            if stage.grammar is not None:
                _check(grammars, stage.grammar)
        sampling = replace(self.sampling, grammar=None, stop=[])
        return replace(
            self, request=replace(self.request, sampling=sampling, stages=stages), stages=stages
        )

    def _plan(self, grammars: Grammars | None) -> Plan:
        chat = self.chat
        sampling = self.sampling
        functions = callable_tools(chat.tools, chat.tool_choice)
        spellings = self.template.layout.tools.syntax.spellings
        required = demands_call(chat.tool_choice)
        if functions:
            _check_settings(sampling, required)
        if functions and not required and sampling.grammar is not None:
            self._check_apart(sampling.grammar, grammars)
        ends = {*self.eos_ids, *sampling.end_token_ids, *sampling.stop_token_ids}
        return Plan(
            alphabet=self.template.alphabet,
            thinking=self.template.thinking.style,
            budget=self._budget(),
            calls={each: self._calls(each, functions, grammars) for each in spellings if functions},
            forbidden=spellings if chat.tools and not functions else (),
            call_required=required,
            answer=None if required else sampling.grammar,
            stops=sampling.stop,
            end_ids=frozenset(token for token in ends if token < self.template.tokenizer.size),
        )

    def _check_apart(self, answer: Grammar, grammars: Grammars | None) -> None:
        """A reply that starts with a marker, after any white space, is a call and no answer."""
        assert grammars is not None  # or the answer's grammar would have been refused
        alphabet = self.template.alphabet
        for syntax in self.template.layout.tools.syntax.spellings:
            marker, _ = trigger(syntax, alphabet)
            if syntax.place == "header" or not isinstance(next(runs(marker)), bytes):
                continue  # no text can pass for it
            # Only a schema's grammar is known to cut "{" from what follows, as the plan's does.
            start = "{" if marker.startswith("{") and not answer.is_json else marker
            if grammars.may_begin(answer, map(alphabet.one_by_one, [start, *SPACE])):
                problem = f"may start with white space, or like a call ({syntax.marker})"
                advice = "have it start otherwise, or send a tool_choice other than auto"
                raise RequestError(answer.param, f"{problem}; {advice}")

    def _calls(
        self, syntax: Syntax, functions: list[Function], grammars: Grammars | None
    ) -> Grammar:
        chat = self.chat
        parallel = chat.parallel_tool_calls and not isinstance(chat.tool_choice, NamedTool)
        write = partial(calls_grammar, syntax, self.template.alphabet, parallel=parallel)
        grammar = write(functions)
        if grammars is not None and grammars.problem(grammar):  # find out which is at fault
            for function in functions:
                if function.strict and (problem := grammars.problem(write([function]))):
                    raise unenforceable(function, problem)
        return grammar

    def _budget(self) -> int | None:
        effort = self.template.effort(self.chat)
        if self.sampling.thinking_token_budget is not None:
            return self.sampling.thinking_token_budget
        if effort == "none":
            return 0
        return None if self.template.thinking.efforts else EFFORT_BUDGETS.get(effort or "")

    def _opening(self, thinking: Thinking | None) -> Opening:
        """Only the prompt's very end counts, or the assistant's own unfinished message."""
        chat = self.chat
        if thinking is None:
            return "answer"
        if chat.continue_final_message:
            last = chat.messages[-1]
            unclosed = thinking.open in last.text.rpartition(thinking.close)[2]
            return "reasoning" if unclosed and last.role == "assistant" else "answer"
        if chat.add_generation_prompt is False:
            return "start"
        tail = self.prompt.rstrip()
        if tail.endswith(thinking.open):
            return "reasoning"
        return "answer" if tail.endswith(thinking.close) else "start"

    def _open_calls(self, stage: Stage, output: Completion) -> CallReader:
        assert self.stages is not None
        spellings = self.template.layout.tools.syntax.spellings
        [syntax] = [each for each in spellings if self.stages.named[calls_stage(each)] is stage]
        functions = {tool.function.name: tool.function for tool in self.chat.tools}
        seed = choice_seed(self.sampling.seed, output.index) if output.seed is None else output.seed
        return CallReader(syntax, self.template.alphabet, functions, partial(self._call_id, seed))

    def _call_id(self, seed: int, index: int) -> str:
        """Without the prompt, a seed would give the same ids in every turn."""
        digest = hashlib.sha256(b"%d %d " % (seed, index) + self._prompt_digest).digest()
        return "".join(_ID_LETTERS[byte % len(_ID_LETTERS)] for byte in digest[:_ID_LENGTH])

    @cached_property
    def _prompt_digest(self) -> bytes:
        return hashlib.sha256(json.dumps(self.request.prompt).encode()).digest()


def end_ids(template: ChatTemplate, chat: Chat, eos_ids: Collection[int]) -> tuple[int, ...]:
    """The tokens that end this turn besides EOS, which a fine-tune may have left as the base's."""
    ends = [] if set(template.turn_end) & set(eos_ids) else list(template.turn_end[:1])
    after_calls = template.layout.tools.syntax.end
    if chat.tools and after_calls and after_calls in template.alphabet.added:
        ends.append(template.alphabet.added[after_calls])
    return tuple(token for token in dict.fromkeys(ends) if token not in eos_ids)


def _check(grammars: Grammars | None, grammar: Grammar) -> None:
    if grammars is None:
        raise RequestError(grammar.param, "needs a model with an EOS token")
    if problem := grammars.problem(grammar):
        raise RequestError(grammar.param, problem)


def _check_settings(sampling: Sampling, required: bool) -> None:
    """For a request that may make a call."""
    if sampling.min_tokens:
        raise RequestError("min_tokens", "does not go with tools, since a call may be shorter")
    if required and sampling.ignore_eos:
        raise RequestError("ignore_eos", "does not go with a tool_choice that demands a call")
