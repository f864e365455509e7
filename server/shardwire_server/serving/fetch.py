"""Turns a Fetch request into its reply. gRPC and the lane are two doors to these steps.

A door calls `select`, takes the memory that it names, and then calls `read`. The doors differ only
in how they wait: gRPC queues for memory and reports errors, and the lane leaves both to gRPC.
"""

from shardwire_core import counters
from shardwire_core.stopwatch import Stopwatch, Timing
from shardwire_protos.checksum import seal_of, seed_for
from shardwire_protos.fetch import (
    END_BYTES,
    InPlace,
    Selection,
    pack_reply,
    pack_timing,
    unpack_request,
)
from shardwire_server.catalog.datasets import Catalog
from shardwire_server.serving.stalls import stalled_share

# The extension sends through a buffer of this size, so a smaller reply gains nothing by it.
SEND_BUFFER_BYTES = 256 << 10
# The memory that stands for a record which is sent in place: a few numbers.
_RANGE_BYTES = 64


class Fetch:
    """One request, which `arrived` at that `time.monotonic()`. `direct`: by the lane."""

    selection: Selection
    # Set if the records are sent from the file's pages, with `send_in_place` instead of `read`.
    in_place: InPlace | None = None

    def __init__(
        self, catalog: Catalog, message: bytes, arrived: float, direct: bool = False
    ) -> None:
        self._stopwatch = Stopwatch(arrived)
        self.request = unpack_request(message)
        self.dataset = catalog.find_again(self.request.dataset)
        self._seed, self._direct = seed_for(message), direct

    def select(self) -> int:
        """Finds the records, and returns the memory that the reply takes. May wait for the disk."""
        with self._stopwatch:
            selection = self.selection = self.dataset.select(self.request)
            if self._direct and selection.in_place and selection.size > SEND_BUFFER_BYTES:
                self.in_place = selection.in_place()
        ranges = SEND_BUFFER_BYTES + selection.count * _RANGE_BYTES
        return sum(map(len, selection.frame)) + (ranges if self.in_place else selection.size)

    def sizes(self) -> tuple[int, int]:
        """Returns the size of the whole reply, and that of its fields before the records."""
        head, annex = self.selection.frame
        return len(head) + self.selection.size + len(annex) + END_BYTES, len(head)

    def read(self) -> bytes:
        """Copies the records into a sealed reply."""
        with self._stopwatch:
            return pack_reply(self.selection, self._seed, self._ready)

    def send_in_place(self, socket: int) -> bytes:
        """Sends the reply but for its seal, which it returns unless a file has changed."""
        assert self.in_place
        head, annex = self.selection.frame
        return seal_of(self.in_place(socket, head, annex + pack_timing(self._ready()), self._seed))

    def _ready(self) -> Timing:
        """Counts the records, which are about to be sent, and returns how long they took."""
        self.dataset.count_sent(self.selection.count, self.selection.size, self._direct)
        timing = self._stopwatch.stop()
        counters.add(("fetch_seconds", "server"), timing.server)
        counters.add(("fetch_seconds", "store"), timing.store)
        return Timing(timing.server, timing.store, stalled_share())
