"""Questions that do not depend on each other go to a store together."""

from concurrent.futures import ThreadPoolExecutor

from shardwire_server.config.spec import spec_from_value
from shardwire_server.formats.choice import choose_format
from shardwire_server.storage.listing import Listing
from support.waiting import eventually


def table_listing(seaweed, proxy):
    bucket = seaweed.bucket({"lake/table/a.parquet": b"rows"})
    return Listing(spec_from_value({"paths": f"s3://{bucket}/lake/table", **proxy.options}))


def once_all_wait(proxy, count, call):
    """Makes the call, while the store answers nothing until it has `count` requests."""
    proxy.gate.clear()
    proxy.forget()
    with ThreadPoolExecutor() as pool:
        result = pool.submit(call)
        try:
            eventually(lambda: len(proxy.waiting) == count)
        finally:
            proxy.gate.set()
        return result.result()


def test_a_folder_is_asked_for_every_marker_at_once(seaweed, proxy):
    listing = table_listing(seaweed, proxy)
    assert once_all_wait(proxy, 3, lambda: choose_format(listing)).name == "parquet"
    assert len(proxy.requests) == 3 + 1  # and one listing


def test_the_folders_above_a_table_are_searched_for_logs_at_once(seaweed, proxy):
    listing = table_listing(seaweed, proxy)
    files = listing.expand(listing.paths, (".parquet",))
    logs_in_two_folders = 5 * 2
    once_all_wait(proxy, logs_in_two_folders, lambda: listing.check_found(files, of_table=True))
    assert len(proxy.requests) == logs_in_two_folders
