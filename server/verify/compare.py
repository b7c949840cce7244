"""Find the first difference between a record and what was recomputed. Floats compare by bits."""

import json
from collections.abc import Mapping
from typing import Any

from ...engine.schedule.sequence import common_length
from ..record.format import Record

_ABSENT = object()
_LONGEST = 60  # characters of a value that are shown


def first_difference(record: Record, ids: Mapping[str, Any], reply: dict[str, Any]) -> str | None:
    """Causes come before their effects: the prompts, then the draws, and then the reply."""
    return (
        difference("prompt_token_ids", record.prompt_token_ids, ids["prompt_token_ids"])
        or _token_difference(record.drawn_token_ids, ids["drawn_token_ids"])
        or difference("drawn_token_ids", record.drawn_token_ids, ids["drawn_token_ids"])
        or difference("reply", _promised(record.reply), _promised(reply))
    )


def difference(path: str, recorded: Any, computed: Any) -> str | None:
    if isinstance(recorded, dict) and isinstance(computed, dict):
        for key in computed | recorded:
            step = f".{key}" if key.isidentifier() else f"[{_shown(key)}]"
            pair = recorded.get(key, _ABSENT), computed.get(key, _ABSENT)
            if found := difference(path + step, *pair):
                return found
        return None
    if isinstance(recorded, list) and isinstance(computed, list):
        for index in range(max(len(recorded), len(computed))):
            if found := difference(f"{path}[{index}]", _at(recorded, index), _at(computed, index)):
                return found
        return None
    return None if _same(recorded, computed) else _contrast(path, recorded, computed)


def _token_difference(recorded: list[list[list[int]]], drawn: list[list[list[int]]]) -> str | None:
    for prompt, candidates in enumerate(zip(recorded, drawn, strict=False)):
        for candidate, (theirs, ours) in enumerate(zip(*candidates, strict=False)):
            if theirs != ours:
                index = common_length(theirs, ours)
                place = f"token {index} (prompt {prompt}, candidate {candidate})"
                return _contrast(place, _at(theirs, index), _at(ours, index))
    return None


def _promised(reply: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in reply.items() if key not in ("id", "created", "model")}
    if isinstance(usage := kept.get("usage"), dict):
        kept["usage"] = {key: n for key, n in usage.items() if key != "prompt_tokens_details"}
    return kept


def _same(recorded: Any, computed: Any) -> bool:
    if type(recorded) is not type(computed):  # JSON has one kind of number: jq writes 2.0 as 2
        return type(recorded) is int and type(computed) is float and recorded == computed
    if type(computed) is float:
        return float.hex(recorded) == computed.hex()
    return bool(recorded == computed)


def _at(items: list[Any], index: int) -> Any:
    return items[index] if index < len(items) else _ABSENT


def _contrast(place: str, recorded: Any, computed: Any) -> str:
    if isinstance(recorded, str) and isinstance(computed, str):
        shared = common_length(map(ord, recorded), map(ord, computed))
        if (start := shared - _LONGEST // 3) > 0:
            place += f" from character {start}"
            recorded, computed = recorded[start:], computed[start:]
    return f"{place}: recorded {_shown(recorded)}, recomputed {_shown(computed)}"


def _shown(value: Any) -> str:
    if value is _ABSENT:
        return "nothing"
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
