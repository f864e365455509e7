"""Packs, buckets and windows with borders, against the documents that they are made of."""

import itertools
import json
import pickle
from collections import Counter, UserDict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwire
from shardwire import ConfigError
from shardwire.order import fitting
from support.token_files import write_megatron

KEYS = ["input_ids", "position_ids", "segment_ids", "label_mask"]


def lengths_like(kind, count):
    random = np.random.default_rng(0)
    if kind == "hard":
        return random.integers(1500, 2601, count)
    median, sigma = {"web": (400, 1.2), "chat": (900, 0.6)}[kind]
    return np.ceil(random.lognormal(np.log(median), sigma, count)).astype(np.int64)


def write(folder, lengths, files=3, first=0, dtype="int32"):
    """Tokens count up from `first`, so each says where it is from. Every third is masked."""
    folder.mkdir(exist_ok=True)
    documents = np.split(np.arange(first, first + sum(lengths)), np.cumsum(lengths)[:-1])
    for number, some in enumerate(np.array_split(np.arange(len(lengths)), files)):
        write_megatron(folder / str(number), [documents[at] for at in some], dtype=dtype)
        (np.concatenate([documents[at] for at in some]) % 3 > 0).tofile(folder / f"{number}.mask")
    return [each.tolist() for each in documents]


def opened(folder, masked=False, **options):
    masks = {"label_mask_paths": f"{folder}/*.mask"} if masked else {}
    return shardwire.open(f"{folder}/*.bin", check_tokens=False, **masks, **options)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Three groups of documents, some empty and some longer than a pack of 64."""
    folder = tmp_path_factory.mktemp("corpus")
    return folder, write(folder, (lengths_like("web", 9000) // 64).tolist())


@pytest.fixture(scope="module")
def source(corpus):
    return opened(corpus[0])


def pieces_of(pack, length=64):
    """Checks a pack's arrays against each other, and returns the tokens of its pieces."""
    assert list(pack) == KEYS
    assert all(array.shape == (length,) and array.flags.writeable for array in pack.values())
    ids, positions, segments, mask = (pack[key].tolist() for key in KEYS)
    runs = [(number, len(list(run))) for number, run in itertools.groupby(segments)]
    assert positions == [at for _, count in runs for at in range(count)]
    spare = runs.pop()[1] if runs[-1][0] == 0 else 0
    assert [number for number, _ in runs] == list(range(1, len(runs) + 1))
    assert not any(mask[length - spare :])
    ends = [0, *itertools.accumulate(count for _, count in runs)]
    return [ids[start:end] for start, end in itertools.pairwise(ends)]


def split(documents, length=64):
    return sorted(
        each[at : at + length] for each in documents for at in range(0, len(each), length)
    )


def plain(records):
    return [{key: array.tolist() for key, array in record.items()} for record in records]


@pytest.mark.parametrize("masked", [False, True])
def test_packs_hold_every_document_once_and_split_only_long_ones(corpus, masked):
    folder, documents = corpus
    packs = list(opened(folder, masked).packed(64, pad_token_id=7))
    assert sorted(piece for pack in packs for piece in pieces_of(pack)) == split(documents)
    ids, _, segments, mask = (np.concatenate([pack[key] for pack in packs]) for key in KEYS)
    assert set(ids[segments == 0]) == {7}
    assert np.array_equal(mask, (segments > 0) & ((ids % 3 > 0) | (not masked)))


def test_cut_packs_have_no_padding_and_drop_only_the_last_tokens(corpus, source):
    packs = source.packed(64, cut=True)
    assert len(packs) == source.num_tokens // 64 > fitting.group_packs(64)
    pieces = [piece for pack in packs for piece in pieces_of(pack)]
    assert sorted(itertools.chain(*pieces)) == list(range(len(packs) * 64))
    owners = np.repeat(np.arange(len(source)), list(map(len, corpus[1])))
    assert all(len(set(owners[piece])) == 1 for piece in pieces)
    assert all(piece == list(range(piece[0], piece[-1] + 1)) for piece in pieces)


@pytest.mark.parametrize("kind", ["web", "chat"])
def test_whole_documents_leave_under_one_percent_of_padding(kind):
    lengths = lengths_like(kind, 10 * fitting.GROUP_DOCUMENTS)
    packs = sum(fitting.count_whole(group, 4096) for group in np.split(lengths, 10))
    assert 1 - lengths.sum() / (packs * 4096) < 0.01


@pytest.mark.parametrize("kind", ["web", "chat", "hard"])
def test_cutting_spares_all_but_three_percent_of_the_documents_that_fit(kind):
    ends, size = np.cumsum(lengths_like(kind, 40_000)), fitting.group_packs(4096) * 4096
    cut = fits = 0
    for first in range(0, ends[-1] - size, size):
        lengths = np.diff(np.unique(np.clip(ends, first, first + size)), prepend=first)
        pieces = np.bincount(fitting.fit(lengths, 4096, True).documents, minlength=len(lengths))
        cut += 1 + ((pieces > 1) & (lengths <= 4096)).sum()  # and one at the group's border
        fits += (lengths <= 4096).sum()
    assert cut / fits < 0.03


@settings(max_examples=150)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=30), st.integers(1, 16), st.booleans())
def test_a_layout_places_each_token_once(lengths, length, cut):
    lengths = np.array([*lengths, -sum(lengths) % length * cut])
    fitted, placed = fitting.fit(lengths, length, cut), []
    for (first, last), repeats in zip(
        itertools.pairwise(fitted.bounds), fitted.repeats, strict=True
    ):
        assert length * cut <= fitted.counts[first:last].sum() <= length
        for at, repeat in itertools.product(range(first, last), range(repeats)):
            start = fitted.skips[at] + repeat * length
            placed += [(fitted.documents[at], start + k) for k in range(fitted.counts[at])]
    assert sorted(placed) == [(d, k) for d, count in enumerate(lengths) for k in range(count)]
    expected = lengths.sum() // length if cut else fitting.count_whole(lengths, length)
    assert fitted.repeats.sum() == expected


SHAPES = {
    "slice": lambda s, join: s[100:5000],
    "backwards": lambda s, join: s[4500::-3],
    "nested": lambda s, join: join([s[8000:], s[:0], join([s[5:900], s[:70]])[3:]]),
    "empty": lambda s, join: s[:0],
}


@pytest.mark.parametrize("shape", [*SHAPES, "select"])
def test_token_methods_survive_composing(corpus, source, shape):
    if shape == "select":
        picks = np.random.default_rng(0).integers(0, len(source), 500)
        part, documents = source.select(picks), [corpus[1][at] for at in picks]
    else:
        part = SHAPES[shape](source, shardwire.concat)
        documents = SHAPES[shape](corpus[1], lambda lists: list(itertools.chain(*lists)))
    tokens = list(itertools.chain(*documents))
    assert part.num_tokens == len(tokens)
    assert [tokens[start:end] for start, end in part.get_document_offsets()] == documents
    if tokens:
        assert plain([part.get_token_range(5, -2)]) == [{"input_ids": tokens[5:-2]}]
    assert plain(part.windows(50, stride=70)) == [
        {"input_ids": tokens[at : at + 50]} for at in range(0, len(tokens) - 49, 70)
    ]
    assert sorted(p for pack in part.packed(64) for p in pieces_of(pack)) == split(documents)
    cut = Counter(token for pack in part.packed(64, cut=True) for token in pack["input_ids"])
    assert cut == Counter(tokens[: len(tokens) // 64 * 64])
    buckets = part.bucketed(batch_size=16)
    assert sorted(r["input_ids"].tolist() for each in buckets for r in each) == sorted(documents)
    with pytest.raises(ConfigError, match="Split the dataset first"):
        part.split_by_source()


def test_a_concatenation_packs_files_of_other_types_and_masks(tmp_path):
    narrow = write(tmp_path / "a", [5, 9, 30, 2], 2, dtype="uint16")
    wide = write(tmp_path / "b", [7, 70, 1], 2, first=100_000)
    packs = list(
        shardwire.concat([opened(tmp_path / "a"), opened(tmp_path / "b", True)]).packed(64)
    )
    assert sorted(piece for pack in packs for piece in pieces_of(pack)) == split(narrow + wide)
    ids, _, segments, mask = (np.concatenate([pack[key] for pack in packs]) for key in KEYS)
    assert np.array_equal(mask, (segments > 0) & ((ids < 100_000) | (ids % 3 > 0)))


@pytest.mark.parametrize("stride", [None, 40, 100])
@pytest.mark.parametrize("options", [{}, {"max_document_length": 5}, {"masked": True}])
def test_windows_with_borders_restart_at_each_document(corpus, stride, options):
    folder, documents = corpus
    source, starts = opened(folder, **options), {each[0] for each in documents if each}
    bare, marked = source.windows(64, stride), source.windows(64, stride, boundaries=True)
    assert len(bare) == len(marked) == (source.num_tokens - 64) // (stride or 64) + 1
    picks = [*range(0, len(bare), 17), len(bare) - 1]
    for at, one, other in zip(picks, bare.get_batch(picks), marked.get_batch(picks), strict=True):
        ids = [at * (stride or 64) + k for k in range(64)]
        assert one["input_ids"].tolist() == other["input_ids"].tolist() == ids
        assert [p[0] for p in pieces_of(other)] == sorted({ids[0], *starts.intersection(ids)})
        assert np.array_equal(other["label_mask"], one.get("label_mask", [True] * 64))


@pytest.mark.parametrize("cut", [False, True])
def test_packs_leave_out_what_is_truncated(corpus, cut):
    folder, documents = corpus
    packs = opened(folder, max_document_length=5).packed(64, cut)
    kept = [token for each in documents for token in each[:5]]
    found = sorted(token for pack in packs for piece in pieces_of(pack) for token in piece)
    assert found == (kept[: len(kept) // 64 * 64] if cut else kept)


def test_a_file_that_is_one_document_is_read_a_piece_at_a_time(tmp_path):
    np.arange(1 << 20, dtype=np.uint32).tofile(tmp_path / "0.bin")
    source = opened(tmp_path, format="tokens", dtype="uint32")
    assert source.packed(64)[1000]["input_ids"].tolist() == list(range(64_000, 64_064))
    assert source.stats()["bytes"] < 1000


@pytest.mark.parametrize(
    "make", [lambda s: s.packed(64), lambda s: s[::-1].packed(64, True), lambda s: s.bucketed(64)]
)
def test_a_second_start_fetches_no_lengths_unless_the_cache_is_damaged(tmp_path, monkeypatch, make):
    monkeypatch.setenv("SHARDWIRE_CACHE_DIR", str(tmp_path / "cache"))
    (np.arange(200_000, dtype=np.uint16) % 7 // 3).tofile(tmp_path / "0.bin")

    def start():
        source = opened(tmp_path, format="tokens", dtype="uint16", eos_token_id=0)
        return len(make(source)), source.stats()["bytes"] > 1 << 20

    length, measured = start()
    assert measured
    assert start() == (length, False)
    for path in (tmp_path / "cache" / "counts").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert start() == (length, True)


def tokenized(row):
    ids = [ord(letter) for letter in row["text"]]
    return {"input_ids": ids, row["key"]: [-100 * (row["key"] == "labels"), *ids[1:]]}


@pytest.fixture
def chats(tmp_path):
    keys = itertools.cycle(["label_mask", "labels", "assistant_masks", "completion_mask"])
    texts = ["?" + chr(200 + n) * (n * 7 % 90) for n in range(60)]
    rows = [json.dumps({"text": text, "key": next(keys)}) for text in texts]
    (tmp_path / "chat.jsonl").write_text("\n".join(rows))
    return shardwire.open(tmp_path / "chat.jsonl").map(tokenized), texts


def test_mapped_records_are_packed_by_given_lengths_with_their_masks(chats):
    source, texts = chats
    packs = list(pickle.loads(pickle.dumps(source.packed(64, lengths=list(map(len, texts))))))
    documents = [list(map(ord, text)) for text in texts]
    assert sorted(piece for pack in packs for piece in pieces_of(pack)) == split(documents)
    assert all(np.array_equal(pack["label_mask"], pack["input_ids"] >= 200) for pack in packs)


def test_a_wrong_length_names_its_record(chats):
    source, texts = chats
    lengths = [len(text) + (at == 9) for at, text in enumerate(texts)]
    for shaped in source.packed(64, lengths=lengths), source.bucketed(200, lengths):
        with pytest.raises(ConfigError, match=r"Record 9 .* 64 tokens, but lengths gives it 65"):
            list(shaped)


@pytest.mark.parametrize("cut", [False, True])
def test_a_length_that_is_wrongly_zero_does_not_lose_its_record(chats, cut):
    source, texts = chats
    lengths = [len(text) * (at != 9) for at, text in enumerate(texts)]
    with pytest.raises(ConfigError, match=r"Record 9 .* 64 tokens, but lengths gives it 0"):
        source.packed(64, cut=cut, lengths=lengths)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.packed(0), "at least 1"),
        (lambda s: s.packed(64, cut="yes"), "True or False"),
        (lambda s: s.packed(64, pad_token_id=1 << 31), "are int32"),
        (lambda s: s.packed(64, lengths=[1, 2]), "each of the 9,000 records"),
        (lambda s: s.packed(64, lengths=len), "each of the 9,000 records"),
        (lambda s: s.packed(64, lengths=[1.5] * 9000), "float64"),
        (lambda s: s.packed(64, lengths=[-1] * 9000), "from -1"),
        (lambda s: s.map(dict).packed(64), "Pass lengths="),
        (lambda s: s.map(str).packed(64, lengths=[1] * 9000)[0], "Tokenize it"),
        (lambda s: shardwire.mix([s]).packed(64), "mix the results"),
        (lambda s: s.bucketed(), "max_tokens or batch_size"),
        (lambda s: s.bucketed(64), r"Record \d+ .* but max_tokens is 64"),
        (lambda s: s.windows(64, stride=0), "at least 1"),
    ],
)
def test_bad_arguments_are_explained(source, call, message):
    with pytest.raises(ConfigError, match=message):
        call(source)


@pytest.mark.parametrize(
    "limits",
    [{"max_tokens": 16384}, {"batch_size": 32}, {"max_tokens": 1 << 18, "batch_size": 100}],
)
def test_buckets_keep_their_limits_with_under_five_percent_of_padding(tmp_path, limits):
    lengths = np.minimum(lengths_like("web", 20_000), 16384)
    (tmp_path / "n.jsonl").write_text("\n".join(map(str, range(len(lengths)))))
    source = shardwire.open(tmp_path / "n.jsonl")
    buckets = list(source.bucketed(lengths=lengths, **limits))
    assert sorted(itertools.chain(*buckets)) == list(range(len(lengths)))
    cells = [len(bucket) * lengths[bucket].max() for bucket in buckets]
    assert max(cells) <= limits.get("max_tokens", np.inf)
    assert max(map(len, buckets)) <= limits.get("batch_size", np.inf)
    assert 1 - lengths.sum() / sum(cells) < 0.05
    if len(limits) == 1:  # and it does not get there with small batches
        [(name, limit)] = limits.items()
        assert np.mean(cells if name == "max_tokens" else list(map(len, buckets))) > 0.85 * limit
    assert list(source.bucketed(lengths=lengths, seed=1, **limits)) != buckets


VIEWS = {
    "whole": lambda s: s.packed(64),
    "cut": lambda s: s.packed(64, cut=True),
    "stride": lambda s: s.windows(64, 50),
    "borders": lambda s: s.windows(64, boundaries=True),
    "selected windows": lambda s: s[::2].windows(64),
    "buckets": lambda s: s.bucketed(2048),
}


@pytest.mark.parametrize("make", VIEWS.values(), ids=VIEWS)
def test_origins_give_the_tokens_of_a_record(corpus, source, make):
    view, files = make(source), source.shard_map.names
    for index in range(0, len(view), len(view) // 7):
        records = view[index] if isinstance(view[index], list) else [view[index]]
        traced = [
            corpus[1][3000 * files.index(Path(each.file).name) + each.record][
                slice(*each.span or [None])
            ]
            for each in view.locate(index)
        ]
        held = [
            each["input_ids"][each.get("segment_ids", each["input_ids"] + 1) > 0]
            for each in records
        ]
        assert list(itertools.chain(*traced)) == list(itertools.chain(*held))


def test_each_view_has_a_fingerprint_of_its_own(source):
    others = [source.windows(64), source.packed(65), source.bucketed(2048, seed=1)]
    views = [*others, *(make(source) for make in VIEWS.values())]
    assert len({view.fingerprint for view in views}) == len(views)
    assert source.windows(64, stride=64).fingerprint == others[0].fingerprint


@pytest.fixture(scope="module")
def served(corpus):
    with shardwire.serve({"t": {"paths": f"{corpus[0]}/*.bin", "check_tokens": False}}) as server:
        yield shardwire.connect(server.endpoint)


@pytest.mark.filterwarnings("ignore:The window holds")
@pytest.mark.parametrize("shuffle", [True, shardwire.Blocks(window="256KiB")])
@pytest.mark.parametrize("make", VIEWS.values(), ids=VIEWS)
def test_a_served_view_resumes_on_other_ranks_within_a_small_budget(source, served, make, shuffle):
    def flat(record):
        return plain(record if isinstance(record, list) else [record])

    view = make(source)
    plan = shardwire.Plan(view, 4, shuffle=shuffle, tail="drop")
    assert len(set(np.concatenate(list(plan)))) == len(view) // 4 * 4
    expected = list(map(flat, view.get_batch(np.concatenate(list(plan[3:9])))))
    again, found = pickle.loads(pickle.dumps(make(served))), []
    for rank in range(2):
        later = shardwire.Plan(
            again, 3, shuffle=shuffle, rank=rank, world_size=2, state=plan.state(3)
        )
        with again.stream(later[:4], max_bytes=1000) as batches:
            found += [flat(record) for batch in batches for record in batch]
    assert sorted(map(str, found)) == sorted(map(str, expected))
    [(leaf, own), *_] = view._view.leaves(np.arange(5))
    assert own.max() < leaf.length
    assert "tokens" in view._repr_html_()


def test_buckets_check_the_lengths_of_a_tokenizers_own_mapping(source):
    with pytest.raises(ConfigError, match="lengths gives"):
        list(source[:20].map(UserDict).bucketed(max_tokens=64, lengths=[1] * 20))


def test_a_split_refuses_tokens_that_it_could_put_in_two_parts(corpus, source):
    some = source[:200]
    for repeating, cause in [
        (source.windows(64, stride=32), "overlap"),
        (some.windows(64, stride=63, boundaries=True).map(dict), "overlap"),
        (some.select([1, 5, 5, 9]), "repeats"),
        (shardwire.concat([some, opened(corpus[0])[199:300]]), "repeats"),
        (shardwire.concat([some, some]).packed(64), "repeats"),
        (shardwire.concat([some.packed(64), some.packed(64)]), "repeats"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            repeating.split([0.5, 0.5])
    for distinct in [
        some.windows(64),
        some.select([9, 1, 5, 4]),
        shardwire.concat(some.split([0.5, 0.5])).packed(64),
        shardwire.concat([some, some])[100:300],
    ]:
        parts = distinct.split([0.5, 0.5])
        first, second = ({t for each in part for t in each["input_ids"].tolist()} for part in parts)
        assert first & second <= {0}  # the padding


def test_a_split_refuses_the_same_documents_in_two_shapes(source):
    packs = source.packed(64)
    for other in source, source.packed(128), source.windows(64), source[5:9].bucketed(10_000):
        with pytest.raises(ConfigError, match="repeats records"):
            shardwire.concat([packs, other]).split([0.5, 0.5])
    for parts in [packs[:3], packs[3:]], [source[:50].packed(64), source[50:].packed(128)]:
        joined = shardwire.concat(parts)
        assert sum(map(len, joined.split([0.5, 0.5]))) == len(joined)
