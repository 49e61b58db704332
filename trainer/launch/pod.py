"""Runs a pod from start to end: decides whether to start, runs the ranks, and records how that ended."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

from trainer import variables
from trainer.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED, BadInput
from trainer.launch import finished, node, notify, peers, rank, ssh, starters, worker
from trainer.launch.attempt import HEARTBEAT_SECONDS, AttemptFolder, PodLog, StartRecorder
from trainer.launch.options import GRACE_SECONDS, PEER_WAIT_SECONDS, LauncherOptions
from trainer.launch.ranks import RankProcesses
from trainer.runs.ending import Reason
from trainer.runs.folder import ENDED_JSON, HEARTBEAT_TIMEOUT_SECONDS, Superseded, storage_fault
from trainer.runs.parents import ParentCandidates, require_no_worse

QUIET_SECONDS = 5  # before a pod says which peers it waits for
SUPERVISOR_SECONDS = 300  # in which the supervisor has long ended an MPIJob
LAST_RECORD_SECONDS = 10  # a mount that hangs must not keep the pod


def main(arguments: list[str]) -> int:
    options = LauncherOptions.parse(arguments)
    interrupted = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: interrupted.set())
    folder = AttemptFolder.of_pod(options.attempt)
    try:
        node.prepare(options)
        if options.worker:
            return worker.serve(folder, interrupted)
        folder.description()  # which refuses a folder that isn't this run's, before anything is written
        code = Launcher(options, folder, interrupted).run()
        if code and variables.SUPERVISED in os.environ and folder.ended:
            # Its Job would start it again. The workers exit, and the supervisor then deletes them all.
            interrupted.wait(SUPERVISOR_SECONDS)
        return code
    except BadInput as error:
        print(error, file=sys.stderr)
        return EXIT_BAD_INPUT
    except (OSError, Superseded) as error:
        # A start that leaves no record escapes max_hours, so it must not be restarted for free.
        print(f"error: can't start {folder.run}: {error}", file=sys.stderr)
        return EXIT_FAILED


class Launcher:
    """A pod's first process, which decides whether to start, runs the ranks, and records how they ended."""

    def __init__(self, options: LauncherOptions, folder: AttemptFolder, interrupted: threading.Event) -> None:
        self.options, self.folder, self.interrupted = options, folder, interrupted
        self.node = starters.node_rank()
        self.leads = self.node == 0
        self.by_hand = variables.BY_HAND in os.environ
        self.log = PodLog(folder.logs, options.attempt, self.node)
        self.recorder = StartRecorder(folder, options.nodes)
        self.done = threading.Event()
        self.code = EXIT_FAILED
        self.ended: Reason | None = None
        self.superseded: Superseded | None = None

    def run(self) -> int:
        if (code := self._already_over()) is not None or (code := self._wait_for_peers()) is not None:
            return code
        if self.leads:
            self.recorder.start_clock()
            if not self._become_leader():
                return EXIT_INTERRUPTED if self.interrupted.is_set() else EXIT_FAILED
            if self.folder.finished:
                self.recorder.heartbeat(0)
                return 0
        heartbeats = threading.Thread(target=self._send_heartbeats, daemon=True)
        heartbeats.start()
        try:
            self.code = self._exit_code(self._run_ranks())
        except Superseded as error:
            self.superseded = error
            self.log.say(f"error: {error}")
        except OSError as error:
            if not storage_fault(error):
                raise
            self.log.say(f"the storage failed, so the pod stops: {error}")
            self.code = EXIT_BAD_INPUT if self.ended else EXIT_INTERRUPTED
        finally:
            if not self.superseded:
                self._notify()
            self.done.set()
            heartbeats.join(LAST_RECORD_SECONDS)
        return self.code

    def _already_over(self) -> int | None:
        if self.folder.finished:
            if self.leads:
                finished.require_current(self.folder, rank.environment(self.options, "", os.environ))
                print(f"{self.folder.run} is already finished.", file=sys.stderr)
            return 0
        finished.require_result_not_lost(self.folder)
        if not self.by_hand and (ended := self.folder.ended):
            print(f"error: {ended.message}; raise compute.attempt to start again", file=sys.stderr)
            self._notify()  # The pod that ended it may have been lost before it could.
            return EXIT_BAD_INPUT
        return None

    def _notify(self) -> None:
        notify.if_over(self.folder, self.ended, self.log.say, leads=self.leads)

    def _become_leader(self) -> bool:
        """Waits for the last start to end or lose its heartbeat. A replaced pod may still be saving."""
        seen, heard = self.recorder.last_heartbeat(), time.monotonic()
        deadline = heard + (0 if self.by_hand else GRACE_SECONDS + HEARTBEAT_SECONDS)
        if seen:
            print("Waiting to see whether this run's last start is still alive.", file=sys.stderr)
        while seen and time.monotonic() - heard < HEARTBEAT_TIMEOUT_SECONDS:
            if self.interrupted.wait(1):
                return False
            if (now := self.recorder.last_heartbeat()) != seen:
                seen, heard = now, time.monotonic()
                if seen and heard > deadline:
                    break
        else:
            if self.recorder.begin():
                return True
        print(f"error: another process is running {self.folder.run}; stop it, or wait", file=sys.stderr)
        return False

    def _send_heartbeats(self) -> None:
        while not self.done.wait(HEARTBEAT_SECONDS):
            self._record(None)
        self._record(self.code)
        if self.leads:
            with suppress(BadInput, OSError, Superseded):
                self.folder.update_billed_time()

    def _record(self, exit_code: int | None) -> None:
        try:
            with suppress(OSError):  # a failing mount; the trainer will notice
                self.recorder.heartbeat(exit_code)
        except Superseded as error:
            self.superseded = error
        self.log.save()  # to a file that no other start writes

    def _end(self, reason: Reason, message: str, *, say: bool = True) -> None:
        """Ends the attempt, even if that can't be written down."""
        self.ended = reason
        if say:
            self.log.say(f"error: {message}")
        try:
            self.folder.end(reason, message)
        except OSError as error:
            self.log.say(f"warning: can't write {ENDED_JSON}: {error}")

    def _out_of_time(self) -> bool:
        if not self.leads or self.recorder.hours() < self.options.max_hours:
            return False
        self._end("time", f"the {self.options.max_hours:g} hours of compute.max_hours are used up")
        return True

    def _out_of_restarts(self, failed_now: bool) -> bool:
        failures = self.recorder.failures(expect_progress=not self.options.script) + failed_now
        if not self.leads or self.by_hand or failures <= self.options.max_restarts:
            return False
        message = f"{failures} starts failed or made no progress, more than compute.max_restarts allows"
        self._end("failed", message)
        return True

    def _lacks_parent(self) -> bool:
        """Settles which run a child starts from, or ends the attempt with the reason why none will do."""
        try:
            require_no_worse(self.folder)
            if not (candidates := ParentCandidates.of_pod()):
                return False
            run = candidates.record(self.folder) if self.leads else candidates.choose(self.folder.path)
        except BadInput as error:
            self._end("bad input", str(error.problems[0]))
            return True
        if self.leads:
            best = f", the best of {len(candidates.folders)} by {candidates.criterion}"
            self.log.say(f"starting from {run}{best if candidates.criterion else ''}")
        return False

    def _has_damaged_parent(self) -> bool:
        try:
            if self.options.script and self.leads:
                finished.require_parent_intact()
            if self.leads and not self.folder.markers():  # after which it goes on with its stored rows
                finished.require_teachers_intact()
        except BadInput as error:
            self._end("bad input", "\n".join(map(str, error.problems)))
            return True
        return False

    def _run_ranks(self) -> int:
        options = self.options
        if self.leads:
            if self.by_hand or not self.folder.ended:
                self.folder.reopen()
            if self.folder.ended or self._out_of_time() or self._out_of_restarts(False):
                return EXIT_BAD_INPUT
        if self._lacks_parent() or self._has_damaged_parent():
            return EXIT_BAD_INPUT
        if options.script:
            (self.folder.path / self.folder.script_node(self.node)).unlink(missing_ok=True)
            if self.leads:
                self.folder.start_script(options.script, options.args)
        os.environ[variables.START] = str(self.folder.start)
        ranks, stopping = RankProcesses(options, self.log), False
        while (outcome := ranks.poll()) is None:
            if self.superseded:
                raise self.superseded  # the ranks die with this process, and get no time to save
            if not stopping and (self.interrupted.is_set() or self._out_of_time()):
                stopping = True
                ranks.stop()
            time.sleep(0.1)
        if outcome == EXIT_BAD_INPUT and not self.folder.ended:
            message = "\n".join(dict.fromkeys(ranks.errors)) or "the program exited 2"
            self._end("bad input", message, say=False)
        return outcome

    def _wait_for_peers(self) -> int | None:
        """Returns the pod's exit code, or None once all peers have come. The wait uses up no hours."""
        if self.options.mpi:  # A new pod's name can take a while to resolve.
            return self._wait(lambda: ssh.unreachable(starters.hosts(self.options)), pause=1)
        if self.options.nodes == 1:
            return None
        with closing(
            peers.BarrierLeader(self.options.nodes) if self.leads else peers.BarrierFollower(self.node)
        ) as side:
            return self._wait(side.missing, pause=0)

    def _wait(self, look: Callable[[], dict[str, str]], pause: float) -> int | None:
        began, reports, checks = time.monotonic(), 0, 0
        expected = began  # since when the peers should have answered
        while missing := look():
            waited = time.monotonic() - began
            # Under Kueue, an MPIJob's launcher starts before its workers have nodes, however long those take.
            if variables.SUPERVISED in os.environ and any(map(ssh.has_no_pod, missing.values())):
                expected = time.monotonic()
            if waited > QUIET_SECONDS + 60 * reports:
                reports += 1
                self.log.say("\n".join(f"Waiting for {peer}: {why}" for peer, why in missing.items()))
                self.log.save()
            if time.monotonic() - expected > PEER_WAIT_SECONDS:
                self.log.say(f"error: gave up on {', '.join(missing)} after {waited / 60:.0f} minutes")
                self.log.save()
                return EXIT_FAILED
            if waited > HEARTBEAT_SECONDS * checks:
                checks += 1
                if (code := self._already_over()) is not None:
                    return code
            if self.interrupted.wait(pause):
                return EXIT_INTERRUPTED
        return None

    def _exit_code(self, code: int) -> int:
        """Records the outcome, and returns the pod's exit code, given that of its ranks."""
        if code == 0 and self.options.script:
            self.folder.finish_script(self.node, 1 if self.options.mpi else self.options.nodes)
        if self.folder.finished and self.leads:
            self.folder.reopen()
        if code == 0 or self.folder.finished:
            return 0
        if self.ended or self.folder.ended:
            return EXIT_BAD_INPUT
        if code == EXIT_FAILED:
            self._out_of_restarts(True)
        return code
