"""The step loop: launch a step's trunk, digest the step before while it runs, then read it."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable

from ..sampler.reading import Reading
from .adapters.errors import UnknownAdapter
from .adapters.pool import Adapters
from .checkpoint.named import NamedTensors
from .errors import ControlError
from .fingerprint import Provenance
from .grammar.guide import Ban, Guide
from .grammar.masks import Masks
from .intake import Intake
from .live.resident import Folder, Resident
from .request import Failure, Request, Update
from .run.feeds import Feed, reveal
from .run.launched import Launched, Trunk
from .run.runner import Runner
from .schedule.sequence import Sequence, Span, standing
from .speculation.speculator import Speculator
from .stats import Milestones, Stats
from .tasks.dispatch import task_for
from .tasks.task import Task, TaskFailed, Toolkit


class Engine:
    """Not thread-safe: one thread at a time adds, aborts, steps and gives commands.

    Weights change only while no request is open, so no reply spans two versions of them.
    """

    def __init__(
        self,
        runner: Runner,
        intake: Intake,
        resident: Resident,
        prefix_caching: bool,
        speculator: Speculator | None,
    ) -> None:
        self.runner = runner
        self.intake = intake
        self.resident = resident
        self.fingerprint = resident.provenance.fingerprint
        self.speculator = speculator
        self.adapters = Adapters(runner)
        has_states = runner.layout.state_blocks > 0
        self._kit = Toolkit(
            intake.tokenizer, intake.vocabulary, intake.grammars, speculator, has_states
        )
        self.overlap = runner.overlaps  # launch each step before collecting the last
        self._prefix_caching = prefix_caching
        self._totals: Counter[str] = Counter()
        self.reset()

    def reset(self) -> None:
        """Forget every request, and the prefix cache too: an interrupted step leaves it unsound."""
        self._scheduler = self.runner.new_scheduler()
        self._sequences: dict[int, dict[Sequence, None]] = {}  # by request
        self._owners: dict[Sequence, Task] = {}
        self._without_slot: dict[int, Task] = {}  # whose adapters are not yet on the device
        self._touched: dict[int, Task] = {}  # tasks that may have news
        self._failures: list[Update] = []
        self._masks = Masks(self.intake.grammars, self._scheduler)
        self._trunk: Trunk | None = None  # of the last step, unless that had nothing to compute
        self._in_flight: Launched | None = None  # read, but not collected
        self._silent: set[int] = set()  # requests with no token yet
        self._constrained: set[int] = set()  # requests that may need masks
        self._searches: dict[int, Task] = {}  # of the requests with beams
        self.milestones = Milestones()  # of the last step
        self.adapters.reset()
        if self.speculator:
            self.speculator.reset()

    @property
    def provenance(self) -> Provenance:
        return self.resident.provenance

    def provenance_for(self, lora: str | None) -> Provenance:
        """That of a reply under this adapter. Raises UnknownAdapter."""
        base = self.provenance
        return base if lora is None else base.with_adapter(self.adapters.named(lora))

    @property
    def provenances(self) -> dict[str | None, Provenance]:
        return {name: self.provenance_for(name) for name in (None, *self.adapters.loaded)}

    @property
    def dtype(self) -> str:
        return self.resident.dtype

    @property
    def is_sleeping(self) -> bool:
        return self.resident.is_sleeping

    @property
    def unready(self) -> str | None:
        """Why it cannot run a request, if it cannot."""
        return self.resident.unready

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._failures) or self._in_flight is not None

    @property
    def stats(self) -> Stats:
        scheduler = self._scheduler
        held = sum(len(task.sequences) for task in self._without_slot.values())
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + held,
            used_blocks=scheduler.pool.used,
            blocks=scheduler.pool.size,
            preemptions=scheduler.preemptions,
            **self._totals,
            **(self.speculator.totals if self.speculator else {}),
        )

    def add(self, request: Request) -> None:
        """Queue a request that `intake` has passed."""
        if problem := self.unready:
            self._failures.append(Update(request.id, failure=Failure(problem)))
            return
        try:
            adapter = self.adapters.bind(request.id, request.lora)
        except UnknownAdapter as error:
            self._failures.append(Update(request.id, failure=Failure(str(error), "model")))
            return
        task = task_for(request, self._salt(request, adapter), self._kit)
        self._touched[request.id] = task
        self._sequences[request.id] = dict.fromkeys(task.sequences)
        self._silent.add(request.id)
        if request.constrained:
            self._constrained.add(request.id)
        if request.sampling.beam_width > 1:
            self._searches[request.id] = task
        self._owners |= dict.fromkeys(task.sequences, task)
        if adapter is None:
            self._queue(task)
        else:
            self._without_slot[request.id] = task

    def abort(self, request_id: int) -> None:
        """Free a request's work, in whatever state it is. An unknown id is no error."""
        self._touched.pop(request_id, None)
        self._without_slot.pop(request_id, None)
        self.adapters.release(request_id)
        self._silent.discard(request_id)
        self._constrained.discard(request_id)
        self._searches.pop(request_id, None)
        for sequence in self._sequences.pop(request_id, ()):
            self._release(sequence)

    def step(self, hold: bool = False) -> list[Update]:
        """With `hold`, news is kept for a later step, as long as there is work to launch."""
        self.milestones = Milestones()
        for phase in self._phases():
            phase()
        idle = self._trunk is None
        self._masks.resume(idle)
        return [] if hold and not idle else self._updates()

    def load_lora(self, name: str, folder: Folder, replace: bool = False) -> None:
        """Open requests keep the values that they began with. Raises AdapterError."""
        self.adapters.load(name, folder, replace)

    def unload_lora(self, name: str) -> None:
        self.adapters.unload(name)

    def check_weights(self, folder: Folder) -> None:
        """The quick checks of `update_weights`, which read no weight and need no idle engine."""
        self.resident.check_weights(folder)

    def update_weights(self, source: Folder | NamedTensors) -> None:
        """Like the commands below, it raises ControlError if it is refused or a request is open."""
        self._come_to_rest()
        self.resident.update_weights(source)
        self.fingerprint = self.provenance.fingerprint
        self.reset_prefix_cache()

    def sleep(self, level: int = 1) -> None:
        self.reset_prefix_cache()
        self.resident.sleep(level)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        self.resident.wake_up(tags)

    def reset_prefix_cache(self) -> None:
        self._come_to_rest()
        if not self.is_sleeping:  # asleep it is empty, and there may be no cache to size it by
            preemptions = self._scheduler.preemptions  # a counter must never fall
            self.reset()
            self._scheduler.preemptions = preemptions

    def _come_to_rest(self) -> None:
        if self._sequences or self._failures:
            raise ControlError("requests are under way: let them finish first")
        self._collect()  # a step may have run ahead of the last reply

    @property
    def _feeds(self) -> bool:
        return self.overlap and self.runner.takes_feeds

    def _phases(self) -> tuple[Callable[[], None], ...]:
        """The one decision of a step: when to wait for the device."""
        if not self.overlap:
            return self._launch, self._read, self._collect
        if self._in_flight is not None and _awaited(self._in_flight.spans):
            return self._collect, self._launch, self._read
        return self._launch, self._collect, self._read

    def _salt(self, request: Request, adapter: str | None) -> bytes:
        if not self._prefix_caching:  # its own sequences still share its prompt
            return b"request %d" % request.id
        named = f"{self.provenance.fingerprint} {adapter} {request.sampling.cache_salt or ''}"
        return hashlib.sha256(named.encode()).digest()

    def _queue(self, task: Task) -> None:
        for sequence in task.sequences:
            self._scheduler.add(sequence, task.request.call)

    def _launch(self) -> None:
        for request_id in self.adapters.admit():
            self._queue(self._without_slot.pop(request_id))
        feed = self._guess()
        step = self._scheduler.schedule()
        step.rounds.extend(task.round for task in self._searches.values() if task.round)
        for sequence in step.admitted:
            self._set_up_slot(sequence)
        for sequence in step.started:
            if sequence is (task := self._owners[sequence]).sequences[0]:
                self.milestones.scheduled[task.request.id] = task.cached_tokens
        self._trunk = None
        if step.spans:
            self._totals["steps"] += 1
            self._trunk = self.runner.launch(step, feed)
        reveal(feed)

    def _guess(self) -> Feed:
        """Returns the guesses that the device is still drawing, and will give to the next step."""
        feed = self.speculator.guess(len(self._scheduler.running)) if self.speculator else {}
        if self._feeds:
            return feed
        reveal(feed)
        return {}

    def _set_up_slot(self, sequence: Sequence) -> None:
        task = self._owners[sequence]
        sequence.rewritten = False
        self.runner.admit(sequence, task.sampling(sequence), self.adapters.slot_of(task.request.id))

    def _read(self) -> None:
        if self._trunk is None:
            return
        spans = standing(self._trunk.spans)
        rules = self._rules(spans) if self._constrained else {}
        self._in_flight = self.runner.read(Trunk(spans), self._masks.gather(rules) if rules else {})
        if self.speculator and self._feeds:
            self.speculator.follow(self._in_flight)

    def _rules(self, spans: list[Span]) -> dict[Sequence, Guide | Ban]:
        return {
            sequence: rule
            for sequence, _, read_from, stop in spans
            if read_from < stop
            and stop >= len(sequence.tokens)
            and (task := self._owners.get(sequence))
            and (rule := task.rule(sequence))
        }

    def _collect(self) -> None:
        in_flight = self._in_flight
        self._in_flight = None
        if in_flight is None:
            return
        if self._trunk is not None:
            self._trunk.tell_rounds()
        generated = 0
        for span, readings in self._masks.valid(in_flight.collect()):
            # It has no owner if it ended while this step ran.
            if readings and (task := self._owners.get(span.sequence)):
                try:
                    generated += self._digest(task, span, readings)
                except TaskFailed as error:
                    self.abort(task.request.id)
                    self._failures.append(Update(task.request.id, failure=error.failure))
        self._totals["generated_tokens"] += generated

    def _digest(self, task: Task, span: Span, readings: list[Reading]) -> int:
        """Returns how many tokens were drawn. A draw counts whether or not it was appended."""
        sequence = span.sequence
        request = task.request
        before = len(sequence.tokens)
        if changed := task.advance(sequence, readings):
            self._follow(task, changed)
        if changed or request.stream:
            self._touched[request.id] = task
        if span.read_from + len(readings) < before:
            return 0
        if request.id in self._silent:
            self._silent.remove(request.id)
            self.milestones.first_token.append(request.id)
        return len(sequence.tokens) - before or 1

    def _follow(self, task: Task, changed: Iterable[Sequence]) -> None:
        own = self._sequences[task.request.id]
        for sequence in reversed(list(changed)):  # each that must queue goes to the front
            if sequence.finished:
                del own[sequence]
                self._release(sequence)
            else:
                own[sequence] = None
                self._owners[sequence] = task
                self._scheduler.update(sequence)
                if sequence.rewritten:
                    self._set_up_slot(sequence)

    def _updates(self) -> list[Update]:
        touched = self._touched
        self._touched = {}
        updates = self._failures
        self._failures = []
        updates += [update for task in touched.values() if (update := task.update())]
        for update in updates:
            if update.last:
                self.abort(update.request_id)
        return updates

    def _release(self, sequence: Sequence) -> None:
        del self._owners[sequence]
        self._scheduler.remove(sequence)
        self._masks.forget(sequence)
        if self.speculator:
            self.speculator.remove(sequence)


def _awaited(spans: list[Span]) -> bool:
    """Whether so many sequences need a step's readings that the next step should wait for them.

    Waiting idles the device while the host prepares. Not waiting leaves them out of a step.
    """
    return 8 * len([span for span in spans if not span.sequence.runs_ahead]) >= len(spans)
