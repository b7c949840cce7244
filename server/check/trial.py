"""Send the same probes alone, and then among a bounded, growing number of other requests."""

import random
from concurrent.futures import ThreadPoolExecutor

from ...engine.progress import progress
from .client import Answer, Client, Question
from .verdict import Verdict, judge

_STORY = (
    "The ferry left the harbour at dawn with eleven passengers, two goats and a crate of clocks. "
    "By noon the fog had closed in, and the captain, who had made the crossing for thirty years, "
    "admitted that he no longer knew which way the island lay. The clockmaker opened his crate, "
    "wound the largest clock, and said that he had an idea. First, he explained,"
)


def run_trial(client: Client, rounds: int, concurrency: int, max_tokens: int) -> Verdict:
    probes = {
        "greedy, short prompt": Question("A short history of bridges:", 0, 1, max_tokens),
        "greedy, long prompt": Question(_STORY, 0, 2, max_tokens),
        "seeded, short prompt": Question("Once the kettle had boiled, she", 1, 3, max_tokens),
        "seeded, long prompt": Question(_STORY, 0.8, 4, max_tokens, top_p=0.95),
    }
    loads = [max(1, concurrency * turn // rounds) for turn in range(1, rounds + 1)]
    answers: dict[str, list[Answer]] = {name: [] for name in probes}
    with progress("Checking", len(probes) * (1 + rounds) + sum(loads)) as done:

        def ask(question: Question) -> Answer:
            answer = client.ask(question)
            done()
            return answer

        for name, probe in probes.items():
            answers[name].append(ask(probe))
        for turn, load in enumerate(loads):
            draw = random.Random(turn)
            questions = [*probes.values(), *(_other(draw, max_tokens) for _ in range(load))]
            draw.shuffle(questions)
            with ThreadPoolExecutor(len(questions)) as pool:
                replies = dict(zip(questions, pool.map(ask, questions), strict=True))
            for name, probe in probes.items():
                answers[name].append(replies[probe])
    return judge(client.url, client.model, answers, [0, *loads])


def _other(draw: random.Random, max_tokens: int) -> Question:
    """Someone else's request: its own length, settings and seed."""
    words = draw.choices(_STORY.split(), k=draw.randint(3, 60))
    temperature, top_p = draw.choice([(0, 1), (1, 1), (0.7, 0.9)])
    length = draw.randint(1 + max_tokens // 4, max_tokens + max_tokens // 2)
    return Question(" ".join(words), temperature, draw.randrange(10, 2**31), length, top_p)
