"""The walk over a file of pickles, which must find the same ends wherever the file is cut."""

from fuzz.inputs import samples
from fuzz.targets import unpickling
from shardwire_core.pickle_opcodes import BETWEEN, LONGEST_HEAD_BYTES, outline, walk


def seeds() -> list[bytes]:
    return [record * 2 for record in unpickling.seeds()] + samples("pickles/*.pkl")


def run(data: bytes) -> None:
    ends = walk(data, 0).ends
    assert ends == _ends_in_chunks(data, LONGEST_HEAD_BYTES + len(data) % 64)
    try:
        outline(data)
    except ValueError:
        return
    assert ends == [len(data)]


def _ends_in_chunks(data: bytes, size: int) -> list[int]:
    ends: list[int] = []
    at, lines, remembered = 0, 0, BETWEEN
    while at < len(data):
        walked = walk(data[at : at + size], lines, remembered)
        ends += (at + end for end in walked.ends)
        if walked.stuck or not walked.next:
            break
        at, lines, remembered = at + walked.next, walked.lines, walked.remembered
    return ends
