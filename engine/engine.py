"""The step loop: schedule, launch, and then digest the step before while the device works."""

import hashlib
from collections import Counter

from ..sampler.reading import FAILURES, Reading
from .decode.generate import Generate
from .decode.score import Score
from .decode.task import Task
from .intake import Intake
from .model.runner import Capacity, Launched, Runner
from .request import Failure, Request, Update
from .schedule.scheduler import Scheduler
from .schedule.sequence import Sequence, Span
from .stats import Milestones, Stats


class Engine:
    """Not thread-safe: one thread at a time adds, aborts and steps."""

    def __init__(
        self,
        runner: Runner,
        intake: Intake,
        fingerprint: str,
        capacity: Capacity,
        blocks: int,
        prefix_caching: bool,
    ) -> None:
        self.runner = runner
        self.intake = intake
        self.fingerprint = fingerprint
        self.overlap = runner.overlaps  # launch each step before collecting the last
        self._capacity, self._blocks, self._prefix_caching = capacity, blocks, prefix_caching
        self._totals: Counter[str] = Counter()
        self.reset()

    def reset(self) -> None:
        """Forget every request, and the prefix cache too: an interrupted step leaves it unsound."""
        self._scheduler = Scheduler(self._blocks, self._capacity.sequences, self._capacity.tokens)
        self._tasks: dict[int, Task] = {}
        self._owners: dict[Sequence, Task] = {}
        self._touched: dict[int, Task] = {}  # tasks that may have news
        self._in_flight: Launched | None = None
        self._silent: set[int] = set()  # requests with no token yet
        self.milestones = Milestones()  # of the last step

    @property
    def busy(self) -> bool:
        return bool(self._tasks) or self._in_flight is not None

    @property
    def stats(self) -> Stats:
        scheduler = self._scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            used_blocks=scheduler.pool.used,
            blocks=scheduler.pool.size,
            preemptions=scheduler.preemptions,
            **self._totals,
        )

    def add(self, request: Request) -> None:
        """Queue a request that `intake` has passed."""
        task = self._tasks[request.id] = self._touched[request.id] = self._task_for(request)
        self._silent.add(request.id)
        for sequence in task.sequences:
            self._owners[sequence] = task
            self._scheduler.add(sequence)

    def abort(self, request_id: int) -> None:
        """Free a request's work, in whatever state it is. An unknown id is no error."""
        self._touched.pop(request_id, None)
        self._silent.discard(request_id)
        if task := self._tasks.pop(request_id, None):
            for sequence in task.sequences:
                self._release(sequence)

    def step(self) -> list[Update]:
        self.milestones = Milestones()
        launched = self._launch()
        if self.overlap:
            launched, self._in_flight = self._in_flight, launched
        collected = launched.collect() if launched else []
        updates = [update for item in collected if (update := self._digest(*item))]
        touched, self._touched = self._touched, {}
        updates += [update for task in touched.values() if (update := task.update())]
        for update in updates:
            if update.last:
                self.abort(update.request_id)
        return updates

    def _task_for(self, request: Request) -> Task:
        if self._prefix_caching:
            salt = hashlib.sha256((request.sampling.cache_salt or "").encode()).digest()
        else:  # its own candidates still share its prompt
            salt = b"request %d" % request.id
        if request.max_tokens == 0:
            return Score(request, salt)
        return Generate(request, salt, self.intake.tokenizer, self.intake.vocabulary.eos_ids)

    def _launch(self) -> Launched | None:
        step = self._scheduler.schedule()
        for sequence in step.admitted:
            task = self._owners[sequence]
            assert sequence.slot is not None
            if sequence.cached is None:
                sequence.cached = step.admitted[sequence]
                if sequence is task.sequences[0]:
                    self.milestones.scheduled[task.request.id] = sequence.cached
            self.runner.sampler.admit(
                sequence.slot, task.sampling(sequence), sequence.tokens, len(task.request.prompt)
            )
        if not step.spans:
            return None
        self._totals["steps"] += 1
        return self.runner.launch(step.spans)

    def _digest(self, span: Span, readings: list[Reading]) -> Update | None:
        """Hand a span's readings to its task. Returns the request's failure, if there is one."""
        sequence = span.sequence
        if (task := self._owners.get(sequence)) is None:  # it ended while this step ran
            return None
        for reading in readings:
            if reading.token in FAILURES:
                self.abort(task.request.id)
                return Update(task.request.id, failure=Failure(*FAILURES[reading.token]))
        before = len(sequence.tokens)
        task.advance(sequence, readings)
        if drawn := len(sequence.tokens) - before:
            self._totals["generated_tokens"] += drawn
            if task.request.id in self._silent:
                self._silent.remove(task.request.id)
                self.milestones.first_token.append(task.request.id)
        self._touched[task.request.id] = task
        if sequence.finished:
            self._release(sequence)
        return None

    def _release(self, sequence: Sequence) -> None:
        if self._owners.pop(sequence, None) is not None:
            self._scheduler.remove(sequence)
