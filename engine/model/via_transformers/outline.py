"""One of transformers' models with no weights in it, and its attention handed to us."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ....kernels.ops import StartupError
from ...checkpoint.config import one_line

Attend = Callable[..., Tensor]  # takes the arguments of transformers' attention interface


class Outline:
    """Parameters are on the meta device, while buffers, which are small, are real."""

    def __init__(
        self, config: Any, dtype: torch.dtype, masks: Callable[..., object] | None = None
    ) -> None:
        """Without `masks`, transformers makes no attention mask."""
        from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM

        name = "isotoken" if masks is None else "isotoken_with_masks"
        AttentionInterface.register(name, _relay)
        if masks is not None:
            AttentionMaskInterface.register(name, masks)
        with _without_weights():
            self.whole = AutoModelForCausalLM.from_config(
                copy.deepcopy(config),
                dtype=dtype,
                attn_implementation=name,
                trust_remote_code=False,
            )
        self.whole.eval().requires_grad_(False)
        self.body = self.whole.get_decoder()
        self._attend: Attend | None = None
        for module in self.whole.modules():
            module.isotoken_outline = self

    @torch.no_grad()
    def run(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Any:
        """The body's output. All rows go through it as one text, and only attention joins them."""
        self._attend = attend
        try:
            ids = tokens.long()[None]
            at = positions.long()[None]
            return type(self.body).forward(
                self.body, input_ids=ids, position_ids=at, use_cache=False
            )
        finally:
            self._attend = None

    @torch.no_grad()
    def logits(self, output: Any) -> Tensor:
        """What the whole model makes of an output of its body: the head, and any scale or cap."""
        self.body.forward = lambda *args, **options: output
        try:
            hidden = output.last_hidden_state
            logits: Tensor = self.whole(inputs_embeds=hidden, use_cache=False).logits[0]
        finally:
            del self.body.forward
        return logits


def _relay(module: Any, *args: Any, **options: Any) -> tuple[Tensor, None]:
    return module.isotoken_outline._attend(module, *args, **options), None


@contextmanager
def _without_weights() -> Iterator[None]:
    builder = threading.get_ident()  # the hook is the whole process's

    def emptied(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta or threading.get_ident() != builder:
            return None
        return nn.Parameter(parameter.detach().to("meta"), requires_grad=False)

    register: Any = nn.modules.module.register_module_parameter_registration_hook
    with register(emptied):
        yield


def stand_in(module: nn.Module, name: str, value: Tensor) -> None:
    """Give a parameter one value throughout, which takes no memory."""
    shape = module.get_parameter(name).shape
    module.register_parameter(name, nn.Parameter(value.expand(shape), requires_grad=False))


@contextmanager
def refusing(config: Any) -> Iterator[None]:
    """Whatever goes wrong in transformers' code becomes one line."""
    try:
        yield
    except (StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise StartupError(
            f"transformers' code for model type {config.model_type!r} cannot run on our "
            f"attention and cache ({type(error).__name__}: {one_line(error)})"
        ) from error
