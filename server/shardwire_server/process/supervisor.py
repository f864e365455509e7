"""Keeps several worker processes running on one port."""

import asyncio
import logging
import signal
from collections.abc import Callable

from shardwire_core.errors import ShardwireError
from shardwire_server.config.settings import Listening, Settings
from shardwire_server.process.child import Child
from shardwire_server.process.shared_state import SharedState, Worker
from shardwire_server.process.signals import stop_signals

_POLL_SECONDS = 0.05
_FIRST_RESTART_SECONDS, _LONGEST_RESTART_SECONDS = 0.5, 10.0

_log = logging.getLogger(__name__)


async def supervise(
    settings: Settings, state: SharedState, on_ready: Callable[[Listening], None]
) -> None:
    """Runs until SIGTERM or SIGINT, which it passes on. The ports are reserved for the workers."""
    signals = stop_signals()
    children: dict[int, Child] = {}

    async def start(number: int) -> Listening:
        children[number] = Child({}, settings, Worker(state.descriptor, number))
        return await asyncio.to_thread(children[number].listening)

    async def keep(number: int) -> None:
        while True:
            process = children[number].process
            while process.poll() is None:
                await asyncio.sleep(_POLL_SECONDS)
            _log.warning("Worker %d ended with status %d; restarting.", number, process.returncode)
            pause = _FIRST_RESTART_SECONDS
            while True:
                try:
                    await start(number)
                    break
                except (ShardwireError, OSError) as error:
                    _log.error("Worker %d cannot start: %s", number, error)
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_RESTART_SECONDS)

    async def run() -> None:
        numbers = range(settings.workers)
        on_ready((await asyncio.gather(*map(start, numbers)))[0])
        await asyncio.gather(*map(keep, numbers))

    running, stopping = asyncio.create_task(run()), asyncio.create_task(signals.get())
    await asyncio.wait([running, stopping], return_when=asyncio.FIRST_COMPLETED)
    running.cancel()
    for child in children.values():
        child.process.send_signal(stopping.result() if stopping.done() else signal.SIGINT)
    for child in children.values():
        child.wait()
    if not stopping.done():
        await running  # its error
