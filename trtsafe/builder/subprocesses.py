"""Runs functions in a subprocess with the same TensorRT and GPU. It ends with its parent, and leaves no file."""

from __future__ import annotations

import logging
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO, Any, Callable, NoReturn, TypeVar

from .. import forks
from ..errors import BuildError, TrtsafeError
from ..runtime import cache, driver, emulation, tensorrt
from .transient import OutOfMemory, TransientFailure, raise_if_transient

Result = TypeVar("Result")
YIELDED_MEMORY = 76  # the exit status of a child that has ended to free GPU memory for its parent
_STOPPED = 75
_CHILD = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve(sys.argv[1])"
_FAULTS = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGTRAP")
_WINDOWS_ABORT, _WINDOWS_FAULTS, _WINDOWS_CTRL_C = 3, 0xC0000000, 0xC000013A
_POLL_SECONDS = 0.1  # on Windows, a wait without a timeout cannot be interrupted
_running: weakref.WeakSet[Subprocess] = weakref.WeakSet()
_own_folder: str | None = None  # in the child


class Unavailable(BuildError):
    """No subprocess can take this build."""


class Crashed(BuildError):
    """The subprocess has crashed, as with a segmentation fault."""


class Subprocess:
    """One child process. The constructor starts it, or raises `Unavailable`.

    Attributes:
        folder: For temporary files. Whichever of the two processes outlives the other removes it.
    """

    def __init__(self, device: driver.Device | None) -> None:
        if not _is_plain_python():
            raise Unavailable("This is a frozen or embedded Python, which cannot start another.")
        self._device, self._is_checked = device, False
        self._answers: SimpleQueue[tuple[bool, Any] | None] = SimpleQueue()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`close` does)
        self.folder = tempfile.mkdtemp(prefix="trtsafe-")
        command = [sys.executable, *["-O"] * sys.flags.optimize, "-c", _CHILD, self.folder, *map(str, sys.path)]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        try:
            with forks.lock:  # a process that was forked now would keep the pipes open, and `Popen` would wait for it
                self._process = subprocess.Popen(command, **pipes, **_in_its_own_group())
                _running.add(self)
        except OSError as error:
            self._remove_files()
            raise_if_transient(error)
            raise Unavailable(f"{sys.executable} cannot be started: {error}") from error
        threading.Thread(target=_read_all, args=(self._process.stdout, self._answers), daemon=True).start()

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Runs an importable function in the child. A `TrtsafeError` from it is raised here unchanged."""
        if not self._is_checked:
            try:
                index, machine = self._device and self._device.index, cache.key(self._device, [])
                self._exchange(_match_parent, index, machine, emulation.emulator)
            except TrtsafeError as error:
                raise_if_transient(error)
                raise Unavailable(f"Another process cannot build here. {error}") from error
            self._is_checked = True
        return self._exchange(function, *arguments)

    def _exchange(self, *message: object) -> Any:
        assert self._process.stdin
        with suppress(OSError):  # it has ended, and its status says why
            pickle.dump(message, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
        while True:
            with suppress(Empty):
                answer = self._answers.get(timeout=_POLL_SECONDS)
                break
        if answer is None:
            raise self._why_it_ended()
        has_succeeded, value = answer
        if not has_succeeded:
            raise value
        return value

    def _why_it_ended(self) -> BuildError:
        status, output = self._process.wait(), self._output()[-300:].strip()
        if status == YIELDED_MEMORY:
            return OutOfMemory("The builder has stopped, to free GPU memory for the program.")
        if not _is_a_fault(status) and (self._is_checked or status != 1):  # 1 is an error in its imports
            return TransientFailure(f"The builder was stopped, with the status {status}.")
        error = Crashed(f"{tensorrt.title()}'s builder has crashed, with the status {status}. {output}".strip())
        raise_if_transient(error)
        return error

    def _output(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        """Kills the child, from any thread. A call that is waiting raises `TransientFailure`."""
        self._process.kill()

    def close(self) -> None:
        """Kills the child, and removes its files."""
        assert self._process.stdin
        self.kill()
        _running.discard(self)  # first, as a forked process cannot disown a closed pipe
        with suppress(OSError):
            self._process.stdin.close()
        self._process.wait()
        logging.getLogger("trtsafe").debug("The builder's subprocess says: %s", self._output())
        self._remove_files()

    def _remove_files(self) -> None:
        self._log.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def disown(self) -> None:
        """In a forked copy of the parent, lets go of the pipe whose end tells the child that the parent has ended."""
        assert self._process.stdin
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._process.stdin.fileno())


def is_a_subprocess() -> bool:
    return _own_folder is not None


def _is_plain_python() -> bool:
    name = os.path.basename(sys.executable or "")
    is_frozen = getattr(sys, "frozen", False) or "__compiled__" in globals()
    return not is_frozen and bool(re.fullmatch(r"python[\d.]*(w|t|d|_d)?(\.exe)?", name, re.IGNORECASE))


def _in_its_own_group() -> dict[str, Any]:
    """Keeps the terminal's Ctrl-C from the child: the parent may handle that and go on."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NO_WINDOW | subprocess.BELOW_NORMAL_PRIORITY_CLASS}
    return {"start_new_session": True}


def _is_a_fault(status: int) -> bool:
    if sys.platform == "win32":
        return status == _WINDOWS_ABORT or (status >= _WINDOWS_FAULTS and status != _WINDOWS_CTRL_C)
    return any(status == -getattr(signal, name) for name in _FAULTS)


def _read_all(pipe: IO[bytes], messages: SimpleQueue[Any]) -> None:
    """Queues each message, and then None."""
    with pipe, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(pipe))
    messages.put(None)


def _disown_all() -> None:
    for child in list(_running):
        child.disown()
    _running.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)


# The rest runs in the child.


def exit_now(status: int) -> NoReturn:
    """Ends the child from any thread, even within TensorRT's builder."""
    shutil.rmtree(str(_own_folder), ignore_errors=True)
    os._exit(status)


def _serve(folder: str) -> None:
    """Answers each message, until the parent closes the pipe or dies."""
    global _own_folder
    _own_folder = tempfile.tempdir = folder
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever a model prints
    if sys.platform != "win32":
        os.nice(10)
        _exit_on_signals()
    messages: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_receive, args=(requests, messages), daemon=True).start()
    while True:
        function, *arguments = messages.get()
        answer = _answer(function, arguments)  # type: ignore[arg-type]
        try:
            pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
        except OSError:
            exit_now(_STOPPED)
        del arguments, answer


def _receive(pipe: IO[bytes], messages: SimpleQueue[Any]) -> None:
    try:
        _read_all(pipe, messages)
    except Exception:
        traceback.print_exc()
    exit_now(_STOPPED)


def _answer(function: Callable[..., object], arguments: list[object]) -> tuple[bool, object]:
    try:
        return True, function(*arguments)
    except Exception as error:
        traceback.print_exc()
        try:
            raise_if_transient(error)
        except TransientFailure as transient:
            return False, transient
        return False, error if isinstance(error, TrtsafeError) else BuildError(repr(error))


def _exit_on_signals() -> None:
    """Waits for signals on a thread. A Python handler would not run until TensorRT's builder returns."""
    numbers = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    threading.Thread(target=lambda: (signal.sigwait(numbers), exit_now(_STOPPED)), daemon=True).start()


def _match_parent(index: int | None, machine: str, emulator: emulation.Emulator | None) -> None:
    """Raises unless this process has the parent's TensorRT, and can use the same GPU."""
    emulation.emulator = emulator
    if cache.key(None if index is None else driver.device(index), []) != machine:
        raise BuildError("It finds another TensorRT or GPU.")
