"""The life of a worker process. To the user's code it looks like one of torch's."""

import gc
import multiprocessing
import os
import queue
import random
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from shardwire.torch.reader import Reader, Reading, Start
from shardwire.torch.sharing import collate_into, pack
from shardwire.transport.descriptors import send_descriptor
from shardwire.workers.maker import Maker, portable
from shardwire.workers.slabs import Lender, Returned
from shardwire.workers.tasks import Recipe, Result, Task
from shardwire_core.native import _loops

_WATCH_SECONDS = 1.0  # between looks at whether the parent lives
_KEPT_BYTES = 512 << 20  # of free memory, which a worker has needed for an earlier batch


@dataclass(frozen=True)
class Setup:
    """What all of a loader's workers get. It is pickled in one piece, if they are not forked."""

    reading: Reading
    recipe: Recipe
    keyed: bool
    init: Callable[[int], None] | None


class Order(NamedTuple):
    """From the trainer, which sends None to end the worker."""

    task: Task
    start: Start | None  # with a worker's first task of a pass
    returned: list[Returned]


class Ready(NamedTuple):
    error: BaseException | None  # of `worker_init_fn`


class NewSlab(NamedTuple):
    """The slab's descriptor follows."""

    number: int
    size: int


class Done(NamedTuple):
    result: Result
    dropped: list[int]  # slabs


def work(setup: Setup, number: int, seed: int, orders: Connection, reports: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the trainer decides what Ctrl-C ends
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # or a collection would visit, and so copy, all that the trainer had in memory
    _keep_freed_memory()
    reader, parent = Reader(setup.reading), os.getppid()
    waiting: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
    ending = threading.Event()

    def has_trainer() -> bool:
        # Later forks keep its pipes open, and under a fork server it is not the parent.
        trainer = multiprocessing.parent_process()
        return os.getppid() == parent and trainer is not None and trainer.is_alive()

    def listen() -> None:
        try:
            while has_trainer():
                if orders.poll(_WATCH_SECONDS):
                    if (order := orders.recv()) is None:
                        break
                    waiting.put(order)
        except (EOFError, OSError):
            pass
        ending.set()
        waiting.put(None)
        reader.close()
        while has_trainer() and not reports.poll():
            time.sleep(_WATCH_SECONDS)
        os._exit(0)  # nobody is left to end a worker that is stuck

    threading.Thread(target=listen, name="shardwire-orders", daemon=True).start()
    try:
        _become_torch_worker(setup, number, seed)
    except Exception as error:
        reports.send(Ready(portable(error)))
        return
    reports.send(Ready(None))

    def announce(slab: int, size: int, descriptor: int) -> None:
        reports.send(NewSlab(slab, size))
        send_descriptor(reports, descriptor)

    lender = Lender(announce)
    collate_into(lender)
    maker = Maker(setup.recipe, away=True, keyed=setup.keyed, pack=partial(pack, lender=lender))
    start = None
    while (order := waiting.get()) and not ending.is_set():
        task, start = order.task, order.start or start
        lender.take_back(order.returned)
        # A suspect is read by itself, since a record that is fetched ahead might be the killer.
        if start and not task.suspect:
            reader.begin(start, task.tickets[0].number)
            start = None
        result = maker.run(task, None if task.suspect else reader.read)
        if not ending.is_set():
            reports.send(Done(result, lender.dropped()))


def _keep_freed_memory() -> None:
    """Stops glibc from giving each batch's records back to the kernel, to fault them in again."""
    tuned = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"} & set(os.environ)
    if not tuned:
        _loops.tune_malloc(32 << 20, _KEPT_BYTES, 0)  # the highest threshold; arenas as they are


def _become_torch_worker(setup: Setup, number: int, seed: int) -> None:
    """Seeds the global generators as torch does, and runs `worker_init_fn`."""
    torch.set_num_threads(1)
    random.seed(seed + number)
    torch.manual_seed(seed + number)
    np.random.seed(torch_worker._generate_state(seed, number))  # type: ignore[no-untyped-call]
    reading = setup.reading
    info = {"id": number, "num_workers": reading.stride, "seed": seed + number}
    torch_worker._worker_info = torch_worker.WorkerInfo(**info, dataset=reading.source)  # type: ignore[arg-type]
    if setup.init:
        setup.init(number)
