"""`SamplingParams`, as users give them, and `Sampling`, as one prompt gets them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from .errors import RequestError
from .fields import Count, OneOrMany, PerPrompt, TokenId, plain
from .grammar.formats import Grammar, ResponseFormat, StructuredOutputs
from .options import Options
from .seeds import resolve_seed

MAX_BEAM_WIDTH = 32
MAX_BIASES = 2**19  # more than any vocabulary has tokens
MAX_CHOICES = 128
MAX_LOGPROBS = 128  # the most that `--max-logprobs` may allow, and of `logprob_token_ids`
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
_LEAST_TOP_P = 1e-6  # keeps the best token alone, as any smaller top-p does

Bias = Annotated[float, Field(ge=-100, le=100)]
CacheSalt = Annotated[str, Field(min_length=1, max_length=1024)]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
LogprobsMode = Literal["raw", "processed"]
EarlyStopping = bool | Literal["never"]


def _early_stopping(value: Any) -> Any:
    if not isinstance(value, bool) and value != "never":
        raise ValueError('must be false, true or "never"')
    return value


@dataclass(frozen=True, slots=True)
class Sampling:
    """One prompt's settings, with the seed drawn. `SamplingParams` has the defaults."""

    n: int
    best_of: int | None
    seed: int
    temperature: float
    min_p: float
    top_k: int
    top_p: float
    top_p_decay: float
    top_p_min: float
    top_p_reset_ids: int | None
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    prompt_ignore_length: int | None
    logit_bias: Mapping[int, float]
    allowed_token_ids: list[int] | None
    max_tokens: int | None
    min_tokens: int
    ignore_eos: bool
    stop: list[str]
    stop_token_ids: list[int]
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    logprobs: int | None
    logprobs_mode: LogprobsMode
    echo: bool
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    cache_salt: str | None
    beam_width: int
    length_penalty: float
    early_stopping: EarlyStopping
    grammar: Grammar | None
    thinking_token_budget: int | None = None
    return_routed_experts: bool = False
    routed_experts_prompt_start: int = 0
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    end_token_ids: tuple[int, ...] = ()  # count as EOS for this prompt, as a chat's turn end does

    @property
    def candidates(self) -> int:
        """How many sequences run side by side."""
        return max(self.best_of or self.n, self.beam_width)

    @property
    def ranked(self) -> bool:
        """Whether candidates are ranked by their logprobs before any is returned."""
        return self.best_of is not None and self.best_of > 1

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None or (self.echo and self.logprobs is not None)

    @property
    def named_tokens(self) -> list[int]:
        """Those whose logprobs each draw reports, in place of the likeliest."""
        return (self.logprobs is not None and self.logprob_token_ids) or []

    @property
    def tops_read(self) -> int | None:
        """The further tokens that are read at each position. A reply may show fewer."""
        if self.logprobs is None:
            return self.prompt_logprobs
        return max(self.prompt_logprobs or 0, self.logprobs, len(self.named_tokens))


_GIVEN = [field.name for field in fields(Sampling) if field.name != "end_token_ids"]
_SHARED = {
    "n",
    "best_of",
    "logit_bias",
    "allowed_token_ids",
    "logprob_token_ids",
    "stop",
    "stop_token_ids",
}
_HARMLESS_TO_BEAMS: dict[str, list[Any]] = {
    "temperature": [0, 1],
    "min_p": [0],
    "top_k": [0, -1],
    "top_p": [1],
    "top_p_decay": [1],
}


class SamplingParams(Options):
    """How to continue a prompt. docs/sampling.md defines each field.

    None means absent. A scalar field also takes one value for each prompt, as a list, a NumPy
    array or a torch tensor, unless it counts choices or beams.
    """

    REPLACED: ClassVar = {
        "guided_json": 'structured_outputs: {"json": ...}',
        "guided_regex": 'structured_outputs: {"regex": ...}',
        "guided_choice": 'structured_outputs: {"choice": ...}',
        "guided_grammar": 'structured_outputs: {"grammar": ...}',
        "guided_decoding": "structured_outputs",
        "guided_decoding_backend": "structured_outputs, which has one backend",
        "guided_whitespace_pattern": "structured_outputs, which has no whitespace pattern",
    }

    n: Choices = 1
    best_of: Choices | None = None
    seed: PerPrompt[Annotated[int, Field(ge=-(2**63), lt=2**64)]] | None = None

    temperature: PerPrompt[Annotated[float, Field(ge=0, le=2)]] = 1.0
    min_p: PerPrompt[Fraction] = 0.0
    top_k: PerPrompt[Annotated[int, Field(ge=-1)]] = 0
    top_p: PerPrompt[Fraction] = 1.0
    top_p_decay: PerPrompt[Annotated[float, Field(gt=0, le=1)]] = 1.0
    top_p_min: PerPrompt[Fraction] = _LEAST_TOP_P
    top_p_reset_ids: PerPrompt[TokenId] | None = None

    repetition_penalty: PerPrompt[Annotated[float, Field(gt=0)]] = 1.0
    frequency_penalty: PerPrompt[Penalty] = 0.0
    presence_penalty: PerPrompt[Penalty] = 0.0
    prompt_ignore_length: PerPrompt[Count] | None = None
    logit_bias: dict[TokenId, Bias] = Field(default={}, fail_fast=True)
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1)] | None = None

    max_tokens: PerPrompt[Count] | None = None
    min_tokens: PerPrompt[Count] = 0
    ignore_eos: PerPrompt[bool] = False
    stop: OneOrMany[Stop] = Field(default=[])
    stop_token_ids: TokenIds = Field(default=[])
    include_stop_str_in_output: PerPrompt[bool] = False
    skip_special_tokens: PerPrompt[bool] = True

    logprobs: PerPrompt[TopCount] | None = None
    prompt_logprobs: PerPrompt[TopCount] | None = None
    logprob_token_ids: Annotated[TokenIds, Field(max_length=MAX_LOGPROBS)] | None = None
    logprobs_mode: PerPrompt[LogprobsMode] = "raw"
    echo: PerPrompt[bool] = False
    return_routed_experts: PerPrompt[bool] = False
    routed_experts_prompt_start: PerPrompt[Count] = 0

    add_special_tokens: PerPrompt[bool] | None = None
    truncate_prompt_tokens: PerPrompt[Annotated[int, Field(ge=-1)]] | None = None
    cache_salt: PerPrompt[CacheSalt] | None = None

    beam_width: Annotated[int, Field(ge=1, le=MAX_BEAM_WIDTH)] | None = None
    use_beam_search: bool | None = None
    length_penalty: PerPrompt[Annotated[float, Field(ge=-10, le=10)]] = 1.0
    early_stopping: PerPrompt[Annotated[EarlyStopping, BeforeValidator(_early_stopping)]] = False

    structured_outputs: StructuredOutputs | None = None
    response_format: ResponseFormat | None = None
    thinking_token_budget: PerPrompt[Count] | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _with_integer_keys(cls, bias: Any) -> Any:
        """JSON can only spell a key as a string."""
        if not isinstance(bias, dict):
            return bias
        if len(bias) > MAX_BIASES:
            raise ValueError(f"has {len(bias)} tokens; the limit is {MAX_BIASES}")
        parsed = {
            int(key) if isinstance(key, str) and key.isdecimal() else plain(key): plain(value)
            for key, value in bias.items()
        }
        if len(parsed) < len(bias):
            raise ValueError("names one token twice")
        return parsed

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.best_of is not None and self.best_of < self.n:
            raise RequestError("best_of", f"is {self.best_of}, but must be at least n ({self.n})")
        if isinstance(self.stop, list) and len(self.stop) > MAX_STOPS:
            raise RequestError("stop", f"has {len(self.stop)} strings; the limit is {MAX_STOPS}")
        self._check_beams()
        if self.logprob_token_ids:
            self._check_named()
        formatted = self.response_format is not None and self.response_format.type != "text"
        if formatted and self.structured_outputs:
            raise RequestError("structured_outputs", "does not go with response_format; send one")
        if formatted or self.structured_outputs:
            self._refuse_settings({"min_tokens": [0], "ignore_eos": [False]}, "structured output")
        return self

    def _check_beams(self) -> None:
        width = self.width
        if self.use_beam_search is False and width > 1:
            raise RequestError("use_beam_search", f"is false, but beam_width is {width}")
        if width > MAX_BEAM_WIDTH:
            raise RequestError("n", f"is the beam width here, and its limit is {MAX_BEAM_WIDTH}")
        if 1 < width < self.n:
            raise RequestError("n", f"is {self.n}, but must be at most beam_width ({width})")
        if width > 1:
            self._refuse_settings(_HARMLESS_TO_BEAMS | {"best_of": [self.n]}, "beam search")
        elif self.beam_width is None and not self.use_beam_search:
            self._refuse_settings({"length_penalty": [1], "early_stopping": [False]}, "sampling")

    def _check_named(self) -> None:
        if self.width > 1:
            raise RequestError("logprob_token_ids", "does not go with beam search")
        if 0 in (self.max_tokens if isinstance(self.max_tokens, list) else [self.max_tokens]):
            raise RequestError("logprob_token_ids", "applies to new tokens, and max_tokens is 0")

    def _refuse_settings(self, harmless: Mapping[str, list[Any]], mode: str) -> None:
        for name, allowed in harmless.items():
            given = getattr(self, name)
            for value in given if isinstance(given, list) else [given]:
                if value is not None and value not in allowed:
                    raise RequestError(name, f"cannot be {value} in {mode}")

    @property
    def width(self) -> int:
        """The number of beams. 1 is ordinary sampling."""
        return self.beam_width or (self.n if self.use_beam_search else 1)

    @property
    def grammar(self) -> Grammar | None:
        """Not worked out during validation, which a server runs on its event loop."""
        if self.structured_outputs:
            return self.structured_outputs.as_grammar()
        return self.response_format.grammar() if self.response_format else None

    def per_prompt(self, prompts: int) -> list[Sampling]:
        """Each prompt's own settings. Every call draws new seeds for prompts that have none."""
        columns = {name: self._column(name, prompts) for name in _GIVEN}
        columns["seed"] = [resolve_seed(seed) for seed in columns["seed"]]
        columns["beam_width"] = [self.width] * prompts
        if self.logprob_token_ids:
            columns["logprobs"] = [count or 0 for count in columns["logprobs"]]
        samplings = [Sampling(*row) for row in zip(*columns.values(), strict=True)]
        for sampling in samplings:
            if sampling.echo and sampling.logprobs is not None:
                _check_prompt_scores(sampling)
        return samplings

    def given_for(self, prompt: int) -> dict[str, Any]:
        """The fields that were given, as a request for that prompt alone would have them."""
        given = {
            name: value[prompt] if isinstance(value, list) and name not in _SHARED else value
            for name, value in self.model_dump(exclude_unset=True).items()
        }
        if self.logprob_token_ids and given.get("logprobs") is None:  # only Python implies them
            given["logprobs"] = 0
        return given

    def _column(self, name: str, prompts: int) -> list[Any]:
        value = getattr(self, name)
        if name == "stop" and isinstance(value, str):
            value = [value]
        if name in _SHARED or not isinstance(value, list):
            return [value] * prompts
        if len(value) != prompts:
            raise RequestError(name, f"has {len(value)} values for {prompts} prompts")
        default = SamplingParams.model_fields[name].default
        return [default if item is None else item for item in value]


def _check_prompt_scores(sampling: Sampling) -> None:
    """A prompt's processed logprobs must be those that generating its tokens would have given.

    So no setting may depend on the tokens before, or on where the prompt ends.
    """
    if sampling.logprobs_mode == "raw":
        return
    if sampling.prompt_logprobs is not None:
        raise RequestError(
            "prompt_logprobs", "are raw, so they do not go with processed ones in echo"
        )
    in_use = {
        "repetition_penalty": sampling.repetition_penalty != 1,
        "frequency_penalty": sampling.frequency_penalty != 0,
        "presence_penalty": sampling.presence_penalty != 0,
        "top_p_decay": sampling.top_p_decay != 1,
        "top_p_min": sampling.top_p_min > max(sampling.top_p, _LEAST_TOP_P),
        "min_tokens": sampling.min_tokens > 0,
    }
    if sampling.grammar is not None:
        in_use[sampling.grammar.param] = True
    for name, used in in_use.items():
        if used:
            problem = "cannot be applied to a prompt, as echo with processed logprobs would need"
            raise RequestError(name, f'{problem}; leave it out, or use logprobs_mode "raw"')
