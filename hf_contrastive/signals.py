"""Deferral of SIGINT and SIGTERM until the process has saved its progress."""

import os
import signal
import threading
import time
from typing import Any, NoReturn, Self

# A scheduler signals every process, and the launcher then forwards the same signal to its workers.
_DUPLICATE_SECONDS = 1.0


class Terminated(SystemExit):
    """The process received SIGTERM. The exit code is 143, as a shell reports it for that signal."""


class SignalDeferral:
    """After `install_handlers`, the first signal is only recorded, and a second one has its default effect.

    A recorded signal is raised when the context exits. A signal that has a handler of the user's is not deferred.
    """

    def __init__(self, has_launcher: bool = False) -> None:
        self.has_launcher, self.signal_number = has_launcher, 0
        self._previous_handlers: dict[int, Any] = {}
        self._received_time = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        self._restore_handlers()
        if self.signal_number and error_type is None:
            raise_interruption(self.signal_number)

    def install_handlers(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                self._previous_handlers[number] = signal.signal(number, self._record_signal)
        self._process_id = os.getpid()

    def _record_signal(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process_id:  # A forked child inherits the handler, but has nothing to save.
            self._restore_handlers()
            signal.raise_signal(number)
        elif not self.signal_number:
            self.signal_number, self._received_time = number, time.monotonic()
            if not self.has_launcher:  # The default SIGTERM action also stops a process that is in native code.
                self._restore_handlers()
        elif time.monotonic() - self._received_time > _DUPLICATE_SECONDS:
            self._restore_handlers()
            signal.raise_signal(number)

    def _restore_handlers(self) -> None:
        while self._previous_handlers:
            number, handler = self._previous_handlers.popitem()
            if signal.getsignal(number) == self._record_signal:  # Otherwise the user has since installed one.
                signal.signal(number, handler)


def raise_interruption(signal_number: int) -> NoReturn:
    """Raise `KeyboardInterrupt` for SIGINT, and `Terminated` for SIGTERM."""
    if signal_number == signal.SIGINT:
        raise KeyboardInterrupt
    raise Terminated(128 + signal_number)


def leave_process_group(worker_index: int) -> None:
    """Keep a signal to the process group from killing a dataloader worker, which would fail the current step."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
