"""`POST /v1/select`."""

from ...engine.intake import Intake
from ...engine.request import ChoiceScore, Update
from .bodies import SelectBody
from .endpoint import Endpoint, Stamp
from .logprobs import finite
from .pieces import spread
from .replies import ScoreShape, SelectReply, usage_shape


class SelectExchange:
    def __init__(self, intake: Intake, body: SelectBody) -> None:
        self.body = body
        self.requests = [intake.select_request(body)]

    def whole(self, stamp: Stamp, results: list[Update]) -> SelectReply:
        [selection] = [update.selection for update in results if update.selection]
        longest = max(len(each.token_ids) for each in selection.scores)
        return {
            **stamp.envelope("select", "selection"),
            "index": selection.index,
            "text": selection.text,
            "scores": spread(map(_score, selection.scores), len(selection.scores), longest),
            "usage": usage_shape(selection.usage),
        }

    def stream(self, stamp: Stamp) -> None:
        return None


def _score(choice: ChoiceScore) -> ScoreShape:
    logprobs = list(map(finite, choice.token_logprobs))
    return {
        "score": finite(choice.score),
        "token_ids": choice.token_ids,
        "token_logprobs": logprobs,
    }


ENDPOINT = Endpoint(
    path="/v1/select",
    name="select",
    description="Score each choice as a continuation of a prompt or a chat, and name the best.",
    reply=SelectReply,
    body=SelectBody,
    prepare=SelectExchange,
)
