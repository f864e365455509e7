import mmap

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardwire_server.storage.local.known_hashes import KnownHashes
from shardwire_server.storage.local.readahead import pages_of


def test_a_hash_is_known_only_for_the_very_range_of_the_very_files():
    ours, theirs = KnownHashes(), KnownHashes()
    addresses, sizes = np.arange(1, 200) << 17, np.full(199, 20_000)
    ours.keep(ours.keys(addresses, sizes), addresses.view(np.uint64))
    hashes, unknown = ours.find(ours.keys(addresses, sizes))
    assert len(unknown) < 3 and (np.delete(hashes, unknown) == np.delete(addresses, unknown)).all()
    for keys in (
        theirs.keys(addresses, sizes),
        ours.keys(addresses + 1, sizes),
        ours.keys(addresses, sizes - 1),
    ):
        assert len(ours.find(keys)[1]) == 199


@given(st.lists(st.tuples(st.integers(0, 1 << 20), st.integers(0, 300_000)), max_size=8))
def test_exactly_the_pages_of_the_ranges_are_announced_each_once(ranges):
    def pages(start, size):
        return range(start // mmap.PAGESIZE, -(-(start + size) // mmap.PAGESIZE)) if size else ()

    announced = pages_of(*np.array(ranges, np.int64).reshape(-1, 2).T).tolist()
    wanted = {page for each in ranges for page in pages(*each)}
    assert [page for each in announced for page in pages(*each)] == sorted(wanted)
