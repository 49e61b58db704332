"""Spreads work on a stream of rows over forked processes, and gives the results back in the rows' order.

Workers only save time. The caller gets any batch that one fails at, or dies on, back without a result, and
does that work itself. So every error is raised where, and when, it would be on one core.

The standard library's pools won't do: they hang if a worker is killed while it writes, outlive a parent that
calls `os._exit`, and can't start in a daemon process. Nor will spawning, as the imports take seconds.
"""

import gc
import io
import os
import pickle
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Generic, NoReturn, TypeVar

import torch

from trainer.launch.options import signal_when_orphaned
from trainer.tokenize.cores import usable_cores

T = TypeVar("T")
R = TypeVar("R")

ALONE_SECONDS = 0.5  # of work before the first worker starts, so that small data pays nothing
BATCH_SECONDS = 0.05  # of a worker's time
BATCH_BYTES = 2**20
BATCHES_PER_WORKER = 3  # may be held at a time, while an earlier one is waited for
PATIENCE_SECONDS = 300.0  # without a result from any worker, after which the busy ones count as dead


@dataclass
class _Batch(Generic[T, R]):
    """Consecutive items, on their way through a worker."""

    items: list[T] = field(default_factory=list)
    jobs: bytes | None = None
    """What a worker needs of each item, in one pickle after another. None if they can't be pickled."""
    result: R | None = None


class _Worker:
    """A forked process that works on one batch at a time.

    It is safe beside the parent's threads, CUDA and Gloo because it uses nothing of theirs: it closes their
    files, never collects their objects, starts no thread pool, and exits without running any handler.
    """

    def __init__(self, work: Callable[[list[Any]], Any]) -> None:
        self.connection, theirs = Pipe()
        self.batch: _Batch[Any, Any] | None = None
        # The worker keeps these blocked, so a signal to the process group is for the parent to act on.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        collects = gc.isenabled()
        gc.disable()
        try:
            self.pid = os.fork()
            if not self.pid:
                _serve(theirs, work)
        finally:
            theirs.close()
            if collects:
                gc.enable()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def stop(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        self.connection.close()


def _serve(connection: Connection, work: Callable[[list[Any]], Any]) -> NoReturn:
    try:
        gc.freeze()
        gc.enable()
        signal_when_orphaned(signal.SIGKILL)
        os.closerange(3, connection.fileno())
        os.closerange(connection.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        sys.stdout = sys.stderr = os.fdopen(2, "w", 1, closefd=False)  # A thread may have held their locks.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        torch.set_num_threads(1)
        while True:
            count, jobs = connection.recv()
            started, unpickler, result = time.process_time(), pickle.Unpickler(io.BytesIO(jobs)), None
            with suppress(Exception):
                result = work([unpickler.load() for _ in range(count)])
            connection.send((result, time.process_time() - started))
    finally:
        os._exit(0)


class WorkerPool(Generic[T, R]):
    """The processes that work ahead on a stream of items. It starts another only when all are busy."""

    def __init__(self, items: Iterator[T], job: Callable[[T], Any], work: Callable[[list[Any]], R]) -> None:
        """`job` picks what `work` needs of an item. What `work` changes stays in its worker."""
        self._items, self._job, self._work = items, job, work
        self._most = usable_cores() if sys.platform == "linux" else 1  # macOS's libraries don't fork
        self._workers: list[_Worker] = []
        self._batch_size = 1
        self._failure: Exception | None = None
        """Of the stream, which waits its turn behind the items before it."""

    def batches(self) -> Iterator[tuple[list[T], R | None]]:
        """Yields all items in order, each batch with its result, or with None for the caller to work on."""
        spent = 0.0
        for item in self._items:
            started = time.monotonic()
            yield [item], None
            spent += time.monotonic() - started
            if self._most > 1 and spent >= ALONE_SECONDS:
                yield from self._spread()
                return

    def close(self) -> None:
        while self._workers:
            self._workers.pop().stop()

    def _spread(self) -> Iterator[tuple[list[T], R | None]]:
        held: deque[_Batch[T, R]] = deque()
        upcoming, window = self._read(), BATCHES_PER_WORKER * self._most
        while upcoming.items or held:
            while upcoming.items and len(held) < window and self._hand_over(upcoming):
                held.append(upcoming)
                upcoming = self._read()
            is_ready = all(worker.batch is not held[0] for worker in self._workers)
            if is_ready:
                done = held.popleft()
                yield done.items, done.result
            self._collect(patient=not is_ready)
        if self._failure:
            raise self._failure

    def _read(self) -> _Batch[T, R]:
        batch, jobs, pickles = _Batch[T, R](), io.BytesIO(), True
        pickler = pickle.Pickler(jobs, pickle.HIGHEST_PROTOCOL)
        try:
            for item in () if self._failure else islice(self._items, self._batch_size):
                batch.items.append(item)
                try:
                    pickler.dump(self._job(item))
                except Exception:  # Each type refuses in its own way.
                    pickles = False
                if not pickles or jobs.tell() > BATCH_BYTES:
                    break
        except Exception as error:
            self._failure = error
        batch.jobs = jobs.getvalue() if pickles else None
        return batch

    def _hand_over(self, batch: _Batch[T, R]) -> bool:
        """Returns False if the batch has to wait for a worker."""
        if batch.jobs is None:
            return True
        worker = next((each for each in self._workers if not each.batch), None) or self._start()
        if not worker:
            return not self._workers
        try:
            worker.connection.send((len(batch.items), batch.jobs))
            worker.batch, batch.jobs = batch, None
        except OSError:
            self._give_up(worker)
        return True

    def _start(self) -> _Worker | None:
        if len(self._workers) >= self._most:
            return None
        try:
            self._workers.append(_Worker(self._work))
        except OSError:  # no room for another process
            self._most = len(self._workers)
            return None
        return self._workers[-1]

    def _collect(self, patient: bool) -> None:
        """Takes the results that have come. If `patient`, it waits for one."""
        busy = [worker for worker in self._workers if worker.batch]
        ready = wait([worker.connection for worker in busy], PATIENCE_SECONDS if patient else 0)
        for worker in busy:
            if worker.connection in ready:
                self._receive(worker)
            elif patient and not ready:
                self._give_up(worker)

    def _receive(self, worker: _Worker) -> None:
        assert worker.batch
        try:
            worker.batch.result, seconds = worker.connection.recv()
        except (EOFError, OSError):
            self._give_up(worker)
            return
        size = len(worker.batch.items)
        self._batch_size = max(1, min(2 * size, int(size * BATCH_SECONDS / max(seconds, 1e-6))))
        worker.batch = None

    def _give_up(self, worker: _Worker) -> None:
        """It isn't replaced, since the node may have run out of memory."""
        self._workers.remove(worker)
        self._most -= 1
        worker.stop()
        print("a process that prepared rows was lost, and the others take over", file=sys.stderr)
