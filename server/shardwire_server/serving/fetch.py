"""Turns a Fetch request into its reply. gRPC and the lane are two doors to these steps.

A door calls `select`, takes the memory that it names, and then calls `read`. The doors differ only
in how they wait: gRPC queues for memory and reports errors, and the lane leaves both to gRPC.
"""

from shardwire_protos.checksum import SEAL_BYTES, seal_by_record, seed_for
from shardwire_protos.fetch import InPlace, Selection, pack_reply, unpack_request
from shardwire_server.catalog.datasets import Catalog

# For smaller records one vectorised copy is cheaper than a buffer for each.
_IN_PLACE_BYTES = 16 << 10
# The memory that stands for a record which is sent in place.
_VIEW_BYTES = 256


class Fetch:
    """One request. `direct` means that it came by the lane."""

    selection: Selection
    # Set if the records are sent from the file's pages, with `read_in_place` instead of `read`.
    in_place: InPlace | None = None

    def __init__(self, catalog: Catalog, message: bytes, direct: bool = False) -> None:
        self.request = unpack_request(message)
        self.dataset = catalog.find_again(self.request.dataset)
        self._seed, self._direct = seed_for(message), direct

    def select(self, apart: bool = False) -> int:
        """Finds the records, and returns the memory that the reply takes. May wait for the disk.

        With `apart`, the client takes a reply that is sealed by record.
        """
        selection = self.selection = self.dataset.select(self.request)
        if apart and selection.in_place and selection.size >= _IN_PLACE_BYTES * selection.count:
            self.in_place = selection.in_place()
        records = selection.count * _VIEW_BYTES if self.in_place else selection.size
        return sum(map(len, selection.frame)) + records

    def sizes(self) -> tuple[int, int]:
        """Returns the size of the whole reply, and that of its fields before the records."""
        head, annex = self.selection.frame
        return len(head) + self.selection.size + len(annex) + SEAL_BYTES, len(head)

    def read(self) -> bytes:
        """Copies the records into a sealed reply."""
        reply = pack_reply(self.selection, self._seed)
        self.dataset.count_sent(self.selection.count, self.selection.size, self._direct)
        return reply

    def read_in_place(self) -> list[memoryview]:
        """Returns the reply up to the end of its records. Send `seal_in_place` after it."""
        assert self.in_place
        self.dataset.count_sent(self.selection.count, self.selection.size, self._direct)
        return [memoryview(self.selection.frame[0]), *self.in_place.records]

    def seal_in_place(self) -> bytes:
        """Returns the rest of the reply, or raises if a file changed while its pages were sent."""
        assert self.in_place
        head, annex = self.selection.frame
        return annex + seal_by_record(head, self.in_place.hashes(), annex, self._seed)
