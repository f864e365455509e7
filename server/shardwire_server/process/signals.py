"""Turns the signals that stop a server into events on its loop."""

import asyncio
import signal


def stop_signals() -> asyncio.Queue[int]:
    """Catches SIGTERM and SIGINT from now on, and returns the queue in which they arrive."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    return signals
