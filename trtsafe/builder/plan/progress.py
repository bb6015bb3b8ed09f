"""Shows a build's progress on a terminal, and lets Ctrl-C stop it."""

from __future__ import annotations

import signal
import sys
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, ContextManager, Iterator

from ...foreign import IBuilderConfig, IProgressMonitor
from ...runtime import tensorrt


@contextmanager
def monitored(config: IBuilderConfig, label: str, show: bool | None) -> Iterator[None]:
    """A context that shows progress if asked to, and defers Ctrl-C until the builder has stopped."""
    trt = tensorrt.bindings()
    can_stop = hasattr(trt, "IProgressMonitor")
    interrupted = threading.Event()

    def on_interrupt(number: int, frame: object) -> None:
        """Only records the signal: an exception would land in a TensorRT callback, which swallows it."""
        interrupted.set()
        if not can_stop:
            print(f"\n{tensorrt.title()} cannot stop a build. Press Ctrl-C again to end the process.", file=sys.stderr)
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    with ExitStack() as stack:
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, on_interrupt))
        shown = stack.enter_context(bar(label, show))
        if can_stop and config.progress_monitor is None:
            config.progress_monitor = _monitor(trt, shown, interrupted)
        yield
    if interrupted.is_set():
        raise KeyboardInterrupt


def bar(label: str, show: bool | None) -> ContextManager[Any]:
    """Opens a progress bar if `show` asks for one, and by default on a terminal. Else it gives None."""
    is_terminal = bool(sys.stderr and sys.stderr.isatty())
    shows = is_terminal if show is None else show and sys.stderr
    return _ticking_bar(label, 0.2 if is_terminal else 15) if shows else nullcontext()


@contextmanager
def _ticking_bar(label: str, seconds: float) -> Iterator[Any]:
    """Shows a bar whose clock runs even through phases in which TensorRT reports nothing."""
    from tqdm import tqdm

    done = threading.Event()
    with tqdm(desc=f"Building {label}", bar_format="{desc} [{elapsed}{postfix}]", leave=False) as bar:

        def tick() -> None:
            while not done.wait(seconds):
                bar.refresh()

        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield bar
        finally:
            done.set()
            ticker.join()


def _monitor(trt: Any, bar: Any, interrupted: threading.Event) -> IProgressMonitor:
    """Makes the object to which TensorRT reports its phases, and which tells it to stop."""
    phases: dict[str, list[int]] = {}

    def show() -> None:
        if bar is not None:
            running = [f"{name} {done}/{total}" for name, (done, total) in phases.items()]
            bar.set_postfix_str(" > ".join(running[-2:]), refresh=False)

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            phases[name] = [0, steps]
            show()

        def step_complete(self, name: str, step: int) -> bool:
            phases.get(name, [0])[0] = step + 1
            show()
            return not interrupted.is_set()

        def phase_finish(self, name: str) -> None:
            phases.pop(name, None)

    return Monitor()
