"""The tokenizer's routes. FastAPI runs them in threads, so a huge text blocks no stream."""

from fastapi import APIRouter

from ..api.bodies import DetokenizeBody, TokenizeBody
from ..api.replies import Detokenized, TokenizerInfo, Tokens
from .guards import GuardedRoute
from .service import TheService

router = APIRouter(route_class=GuardedRoute)


@router.post("/tokenize")
def tokenize(body: TokenizeBody, service: TheService) -> Tokens:
    """The ids that a prompt or a conversation would be given."""
    service.check_address(body)
    intake = service.intake
    tokens = intake.encode(*intake.text_of(body), body.special_tokens)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": intake.max_model_len}


@router.post("/detokenize")
def detokenize(body: DetokenizeBody, service: TheService) -> Detokenized:
    """The text of some ids, special tokens included."""
    service.check_address(body)
    service.intake.check_ids("tokens", body.tokens)
    tokenizer = service.intake.require_tokenizer("tokens")
    return {"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)[0]}


@router.get("/tokenizer_info")
def tokenizer_info(service: TheService) -> TokenizerInfo:
    pretrained = service.intake.require_tokenizer("tokenizer_info").pretrained
    template = service.intake.chat_template
    return {
        "tokenizer_class": type(pretrained).__name__,
        "bos_token": pretrained.bos_token,
        "eos_token": pretrained.eos_token,
        "pad_token": pretrained.pad_token,
        "unk_token": pretrained.unk_token,
        "chat_template": template.source if template else None,
    }
