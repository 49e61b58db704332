"""Gets a judge's verdicts in parallel, and waits out its outages for a limited time."""

import itertools
import os
import queue
import random
import sys
import threading
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from trainer import activity
from trainer.distributed import interruption
from trainer.errors import Problem
from trainer.inference.scoring.judge import prompts
from trainer.inference.scoring.judge.cache import VerdictCache
from trainer.inference.scoring.judge.prompts import JudgedRow, JudgeRequest, Verdict
from trainer.inference.scoring.judge.server import JudgeRefused, JudgeServer, Outage, Rejected
from trainer.spec.judge import KEY, Judge

__all__ = ["JudgeClient", "JudgeRefused", "JudgeUnavailable"]

PATIENCE_SECONDS = 600.0  # without any reply. The GPUs are billed meanwhile.
CHECK_SECONDS = 120.0  # the same for a judge that has never answered
HOLD_UP_SECONDS = 3000.0  # for which other ranks are kept waiting; their collective fails after an hour
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 30.0
TRIES = 3  # of a request that fails while others succeed, and of an address that has never answered
TICK_SECONDS, PROGRESS_SECONDS = 0.1, 30
_jitter = random.Random()  # The global generator belongs to the run's seed.


class JudgeUnavailable(interruption.Interrupted):
    """The error of a judge whose outage has outlasted our patience. A run can be resumed after it."""


class JudgeClient:
    """A judge that rates answers and compares pairs. None stands for a verdict that can't be read.

    Its methods raise JudgeRefused, JudgeUnavailable, and Interrupted once the rank is told to stop. None of
    them is a collective, so ranks call them within `ranks.on_first` or `ranks.on_each`.
    """

    def __init__(self, spec: Judge, cache: Path | None) -> None:
        """Sends nothing yet. Raises JudgeRefused if the secret has no value."""
        self.spec, self._server, self._cache = spec, JudgeServer(spec), VerdictCache(cache)

    def check(self, has_answered: bool = False) -> None:
        """Asks about a made-up row. Silence is an outage if the address `has_answered`, else a mistake."""
        batch = _RequestBatch(self._server, {"": prompts.probe(self.spec.rubric)}, has_answered)
        if not dict(batch.verdicts())[""]:
            message = f"{self.spec.in_words} gives no verdict that can be read; choose a more able model"
            raise JudgeRefused(Problem(message, f"{KEY}.model"))

    def rate(self, rows: Sequence[JudgedRow], answers: Sequence[str]) -> list[Verdict | None]:
        pairs = zip(rows, answers, strict=True)
        return self._ask([prompts.rating(self.spec.rubric, row, answer) for row, answer in pairs])

    def prefer(
        self, rows: Sequence[JudgedRow], old: Sequence[str], new: Sequence[str]
    ) -> list[Verdict | None]:
        """Returns each new answer's share of the wins over both orders, in which a tie is half a win."""
        pairs = list(zip(rows, old, new, strict=True))
        asked = [
            prompts.preference(self.spec.rubric, row, *order)
            for row, one, other in pairs
            if one != other
            for order in ((other, one), (one, other))
        ]
        found = iter(self._ask(asked))
        return [
            Verdict(0.5, "") if one == other else _both_orders(next(found), next(found))
            for _, one, other in pairs
        ]

    def _ask(self, requests: Sequence[JudgeRequest]) -> list[Verdict | None]:
        """An unreadable verdict isn't kept, so a later call asks again."""
        digests = [request.digest(self.spec.model) for request in requests]
        found = {digest: self._cache.get(digest) for digest in digests}
        lacking = {digest: each for digest, each in zip(digests, requests, strict=True) if not found[digest]}
        try:
            with closing(_RequestBatch(self._server, lacking, has_answered=True).verdicts()) as verdicts:
                for digest, verdict in verdicts:
                    found[digest] = verdict
                    if verdict:
                        self._cache.add(digest, verdict)
        finally:
            self._cache.save()
        return [found[digest] for digest in digests]


def _both_orders(new_first: Verdict | None, old_first: Verdict | None) -> Verdict | None:
    """The reason is that of the order in which the old answer is the first."""
    if not (new_first and old_first):
        return None
    return Verdict((new_first.value + 1 - old_first.value) / 2, old_first.reason)


class _RequestBatch:
    """Requests that threads send and repeat, while the caller's thread watches the clock and the signals.

    The threads are daemons, unlike an executor's, so that a request in flight delays no exit.
    """

    def __init__(self, server: JudgeServer, requests: Mapping[str, JudgeRequest], has_answered: bool) -> None:
        self.server, self.total, self.has_answered = server, len(requests), has_answered
        self._waiting = list(requests.items())[::-1]
        self._done = queue.SimpleQueue[tuple[str, Verdict | None] | Exception]()
        self._over, self._trouble = threading.Event(), ""
        self._began = self._heard = time.monotonic()

    def verdicts(self) -> Generator[tuple[str, Verdict | None], None, None]:
        for _ in range(min(self.server.spec.parallel, self.total)):
            threading.Thread(target=self._work, daemon=True).start()
        done, shown = 0, time.monotonic()
        try:
            while done < self.total:
                activity.pulse()
                with suppress(queue.Empty):
                    if isinstance(outcome := self._done.get(timeout=TICK_SECONDS), Exception):
                        raise outcome
                    done += 1
                    yield outcome
                if done < self.total:
                    self._give_up_if_due()
                if time.monotonic() - shown > PROGRESS_SECONDS:
                    shown, why = time.monotonic(), self._trouble and f"; it {self._trouble}, so we wait"
                    line = f"the judge has answered {done:,} of {self.total:,} requests{why}\n"
                    print(line, end="", file=sys.stderr, flush=True)
        finally:
            self._over.set()

    def _give_up_if_due(self) -> None:
        if interruption.requested.is_set():
            raise interruption.Interrupted
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and time.monotonic() - self._began > HOLD_UP_SECONDS:
            raise JudgeUnavailable(f"the judge has kept all ranks waiting for {HOLD_UP_SECONDS:g} s")
        patience = PATIENCE_SECONDS if self.has_answered else CHECK_SECONDS
        if time.monotonic() - self._heard > patience:
            why = f"{self.server.spec.host} {self._trouble or 'is silent'}, and was given {patience:g} s"
            if self.has_answered:
                raise JudgeUnavailable(f"the judge at {why}")
            raise JudgeRefused(Problem(f"{why}; try again once it answers", KEY))

    def _work(self) -> None:
        while not self._over.is_set():
            try:
                name, request = self._waiting.pop()
            except IndexError:
                return
            try:
                self._done.put((name, self._persist(request)))
            except Exception as error:
                self._done.put(error)
                return

    def _persist(self, request: JudgeRequest) -> Verdict | None:
        """A request that fails while the server answers a probe, as a long row may, has no verdict."""
        faults = 0
        for tries in itertools.count(1):
            try:
                left_out = self.server.left_out
                try:
                    reply = self.server.complete(request)
                    self._hear()
                    return request.read(reply)
                except Rejected:
                    self.server.probe()
                    self._hear()
                    if left_out == self.server.left_out:
                        break
                except Outage as outage:
                    if outage.own_fault and self.has_answered:
                        self.server.probe()
                        self._hear()
                        if (faults := faults + 1) == TRIES:
                            break
                    raise
            except Outage as outage:
                if not (outage.reached or self.has_answered) and tries >= TRIES:
                    message = (
                        f"{self.server.spec.host} {outage.why}; correct the address, or start the server"
                    )
                    raise JudgeRefused(Problem(message, f"{KEY}.url")) from None
                self._trouble = outage.why
                backoff = min(LONGEST_PAUSE_SECONDS, FIRST_PAUSE_SECONDS * 2 ** min(tries - 1, 16))
                if self._over.wait(min(outage.pause, PATIENCE_SECONDS) + backoff * _jitter.uniform(0.5, 1)):
                    break
        return None

    def _hear(self) -> None:
        self._heard, self._trouble = time.monotonic(), ""
