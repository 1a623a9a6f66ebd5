"""Running functions in child processes. A forked child starts with the kernels already loaded."""

import faulthandler
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lshdb
from tools.fault_injection import oracle, workload
from tools.small_segments import small_segments

CAN_FORK = hasattr(os, "fork")
CONTEXT: Any = multiprocessing.get_context("fork" if CAN_FORK else "spawn")
HUNG, KILLED = "hung", "died of SIGKILL"
# A child that sends nothing for longer has hung. This allows for compiling on a busy machine.
_TIMEOUT_SECONDS = 600


@dataclass
class TrialReport:
    counts: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)


def receive_message(pipe: Any) -> bytes | None:
    """Return the next message, or None after a timeout or when the sender has exited."""
    try:
        # Polling in steps makes a suspension of the whole trial count as one second at most.
        if any(pipe.poll(1) for _ in range(_TIMEOUT_SECONDS)):
            return bytes(pipe.recv_bytes())
    except EOFError, BrokenPipeError:
        pass
    return None


def _run_and_report(function: Callable[[], str | None], pipe: Any) -> None:
    try:
        faulthandler.disable()
        if sys.platform != "win32":
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        pipe.send_bytes((function() or "").encode())
    except BaseException:
        pipe.send_bytes(f"raised {traceback.format_exc(-4)[-2000:]}".encode())
    finally:
        os._exit(0)


class ChildProcess:
    """Starts `function`, which returns a short string. Without fork, it must be picklable."""

    def __init__(self, function: Callable[[], str | None]) -> None:
        self._pipe, child_pipe = CONTEXT.Pipe(duplex=False)
        self._process = CONTEXT.Process(target=_run_and_report, args=(function, child_pipe))
        with child_pipe:
            self._process.start()
        self.pid: int = self._process.pid
        self._is_killed = False

    def kill(self) -> None:
        self._process.kill()
        self._is_killed = True

    def is_running(self) -> bool:
        return bool(self._process.is_alive())

    def wait_for_result(self) -> str:
        """Return the function's result, or "raised ...", "died of SIG..." or "hung"."""
        # A killed child's pipe may stay open, in a child of its own.
        message = None if self._is_killed else receive_message(self._pipe)
        if message is None and not self._is_killed:
            self._process.join(10)
            if self.is_running():
                self.kill()
                message = HUNG.encode()
        self._process.join()
        exit_code = self._process.exitcode
        if message is None and not exit_code:  # It ended by itself before the kill.
            message = receive_message(self._pipe)
        self._process.close()
        self._pipe.close()
        if message is not None:
            return message.decode()
        if exit_code >= 0:
            return f"died of exit code {exit_code}"
        return f"died of {signal.Signals(-exit_code).name}" if CAN_FORK else KILLED


def load_kernels(names: Sequence[str]) -> None:
    """Load every kernel that the trials use for the index cases `names` into this process."""
    for name in names:
        with small_segments(), tempfile.TemporaryDirectory() as directory:
            model = workload.create_database(Path(directory), [name])
            with lshdb.open(directory) as db:
                for step in workload.draw_history(random.Random(0), model, 16):
                    workload.apply_step(db, step)
                oracle.verify_database(db, [step.model])
