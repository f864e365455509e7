"""Keeps several worker processes running on one port."""

import asyncio
import logging
import signal
from collections.abc import Callable

from shardwire_core.errors import ShardwireError
from shardwire_server.config.settings import Listening, Settings
from shardwire_server.process.child import Child
from shardwire_server.process.shared_state import Board

_POLL_SECONDS = 0.05
_FIRST_RESTART_SECONDS, _LONGEST_RESTART_SECONDS = 0.5, 10.0

_log = logging.getLogger(__name__)


async def supervise(
    settings: Settings, board: Board, on_ready: Callable[[Listening], None]
) -> None:
    """Runs until SIGTERM or SIGINT, which it passes on. The ports are reserved for the workers."""
    loop = asyncio.get_running_loop()
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.put_nowait, number)
    children: dict[int, Child] = {}

    async def start(slot: int) -> Listening:
        children[slot] = Child({}, settings, worker=(board.descriptor, slot))
        return await asyncio.to_thread(children[slot].listening)

    async def keep(slot: int) -> None:
        while True:
            process = children[slot].process
            while process.poll() is None:
                await asyncio.sleep(_POLL_SECONDS)
            _log.warning("Worker %d ended with status %d; restarting.", slot, process.returncode)
            pause = _FIRST_RESTART_SECONDS
            while True:
                try:
                    await start(slot)
                    break
                except (ShardwireError, OSError) as error:
                    _log.error("Worker %d cannot start: %s", slot, error)
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_RESTART_SECONDS)

    async def run() -> None:
        slots = range(settings.workers)
        on_ready((await asyncio.gather(*map(start, slots)))[0])
        await asyncio.gather(*map(keep, slots))

    running, stopping = asyncio.create_task(run()), asyncio.create_task(signals.get())
    await asyncio.wait([running, stopping], return_when=asyncio.FIRST_COMPLETED)
    running.cancel()
    for child in children.values():
        child.process.send_signal(stopping.result() if stopping.done() else signal.SIGINT)
    for child in children.values():
        child.wait()
    if not stopping.done():
        await running  # its error
