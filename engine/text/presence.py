"""Check that a chat template has put every message's text into the prompt."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from ...sampler.errors import RequestError
from .history import Said
from .sandbox import Entries

_FEW_ENTRIES = 12  # so few that to render them again costs next to nothing
_SAMPLE = 200  # characters
_TELLING = 16  # characters; a shorter text, such as "a", may turn up in the prompt by chance
_ESCAPED = re.compile(r'["\\\x00-\x1f]')  # by templates that quote a text
_MARK = "9041{:07}7723"  # digits come through any filter
_MARKS = re.compile(r"9041(\d{7})7723")


def plainly_present(entries: Entries, prompt: str) -> bool:
    """Whether a long conversation's texts are all seen in the prompt, each after the last.

    Each role must have one text that is too long to be there by chance.
    """
    if len(entries) <= _FEW_ENTRIES:
        return False
    place = 0
    longest = Counter[str]()  # by role
    for entry in entries:
        content = entry["content"]
        text = (content if isinstance(content, str) else content[0]["text"]).strip()
        if text:
            sample = max(map(str.strip, _ESCAPED.split(text[-_SAMPLE:])), key=len)
            if not sample or (place := prompt.find(sample, place)) < 0:
                return False
            place += len(sample)
            longest[entry["role"]] = max(longest[entry["role"]], len(sample))
    return all(length >= _TELLING for length in longest.values())


def check_present(
    said: list[Said],
    instructions: str,
    render: Callable[[list[Said], str], str],
    is_reasoning: Callable[[Said], bool],
) -> None:
    """Render marks in place of the texts, which a template may trim, quote or cut.

    A text that counts as reasoning is exempt, since templates drop that on purpose.
    """
    needed = {
        index for index, each in enumerate(said) if each.text.strip() and not is_reasoning(each)
    }
    needed |= {len(said)} if instructions else set()
    marked = [replace(each, text=each.text and _MARK.format(i)) for i, each in enumerate(said)]
    try:
        prompt = render(marked, instructions and _MARK.format(len(said)))
    except RequestError:  # it reads the texts, and will not take marks for them
        return
    if lost := needed - set(map(int, _MARKS.findall(prompt))):
        if (index := min(lost)) == len(said):
            raise RequestError("tools", "the chat template leaves no place to describe them")
        problem = f"the chat template leaves out the text of this {said[index].role} message"
        raise RequestError("messages", f"at messages[{index}]: {problem}")
