"""What `/v1/select` and `LLM.select` are asked."""

from typing import Annotated

from pydantic import Field

from ...sampler.params import CacheSalt
from ..request import Method
from .messages import TextOrChat

MAX_SELECT_CHOICES = 1024


class Question(TextOrChat):
    choices: Annotated[
        list[Annotated[str, Field(min_length=1)]],
        Field(min_length=1, max_length=MAX_SELECT_CHOICES, fail_fast=True),
    ]
    method: Method = "token_length_normalized"
    cache_salt: CacheSalt | None = None
