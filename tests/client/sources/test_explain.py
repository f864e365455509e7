"""`locate` and `explain`: from an index, or two states, to files and records."""

import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwire
from shardwire import ConfigError, Origin, Plan
from support.parquet_files import numbered, write_parts
from support.record_files import json_lines

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def flat(lists):
    return [each for some in lists for each in some]


def corpus(folder, sizes):
    """Each record holds its own file and number."""
    for number, size in enumerate(sizes):
        path = folder / f"part-{number}.jsonl"
        path.write_bytes(json_lines([str(path), at] for at in range(size)))
    return shardwire.open(folder)


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    return corpus(tmp_path_factory.mktemp("web"), [30, 1, 22])


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    return corpus(tmp_path_factory.mktemp("code"), [17])


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("tokens"), np.random.default_rng(0)
    for number, count in enumerate([40, 0, 1, 25]):
        documents = [[*rng.integers(1, 999, rng.integers(0, 30)), 0] for _ in range(count)]
        np.array(flat(documents), np.uint16).tofile(folder / f"{number}.bin")
    return {"paths": f"{folder}/*.bin", "format": "tokens", "dtype": "uint16", "eos_token_id": 0}


def places(origins):
    return [[origin.file, origin.record] for origin in origins]


def tokens_at(origins):
    """Reads what the origins name from the files themselves."""
    found = []
    for origin in origins:
        stored = np.fromfile(origin.file, np.uint16)
        document = np.split(stored, np.flatnonzero(stored == 0) + 1)[origin.record]
        found += document[slice(*origin.span or [None])].tolist()
    return found


STACKS = {
    "plain": lambda web, code: web,
    "selected": lambda web, code: shardwire.concat([web[::-2], code.select([3, 3, 0])]).map(list),
    "mixed": lambda web, code: shardwire.mix([web, code[2:]], [3, 1], length=50),
    "staged": lambda web, code: shardwire.mix(
        {"web": web, "code": code},
        stages=[(20, {"web": 1, "code": 0}), (30, {"web": 1, "code": 2})],
    ),
    "split": lambda web, code: web.filter(lambda each: each[1] % 5).split([0.8, 0.2])[0],
    "sections": lambda web, code: shardwire.concat([code, shardwire.mix([web, code])[5:30]]),
}


@pytest.mark.parametrize("stack", STACKS)
def test_locate_goes_through_every_view(web, code, stack):
    source = pickle.loads(pickle.dumps(STACKS[stack](web, code)))
    assert [places(source.locate(at)) for at in range(len(source))] == [[each] for each in source]
    assert source.locate(-1) == source.locate(len(source) - 1)


def test_locate_refuses_what_is_no_index(web):
    with pytest.raises(IndexError, match="53"):
        web.locate(53)
    with pytest.raises(TypeError):
        web.locate([1])


@pytest.mark.parametrize("length", [1, 7, 300])
@pytest.mark.parametrize("options", [{}, {"max_document_length": 4}])
def test_a_window_is_traced_to_spans_of_documents(tokens, length, options):
    windows = shardwire.open(**tokens, **options).windows(length)
    for at in range(0, len(windows), 1 + len(windows) // 40):
        assert tokens_at(windows.locate(at)) == windows[at]["input_ids"].tolist()


TOKEN_STACKS = {
    "packed": lambda source: source.packed(16),
    "cut": lambda source: source.packed(16, cut=True),
    "strided": lambda source: source.windows(16, stride=5, boundaries=True),
    "part": lambda source: source.split([0.7, 0.3])[0].windows(16),
    "joined": lambda source: shardwire.concat([source[50:], source[::-3]]).packed(16, cut=True),
    "repacked": lambda source: (w := source.windows(7)).packed(16, lengths=[7] * len(w)),
    "bucketed": lambda source: source.bucketed(max_tokens=64),
    "mixed": lambda source: shardwire.mix([source.packed(16), source[9:].packed(16, cut=True)]),
}


def real_tokens(record):
    if isinstance(record, list):
        return flat(map(real_tokens, record))
    ids = record["input_ids"]
    return (ids[record["segment_ids"] > 0] if "segment_ids" in record else ids).tolist()


@pytest.mark.parametrize("stack", TOKEN_STACKS)
def test_explain_names_every_token_of_packs_and_buckets(tokens, stack):
    source = TOKEN_STACKS[stack](shardwire.open(**tokens))
    plan, steps = run(source, 20, 2, batch_size=3)
    origins = shardwire.explain(source, plan.state(2), plan.state(20))
    assert tokens_at(origins) == real_tokens(steps[2:])


def test_a_served_file_is_named_without_the_servers_folder(tokens):
    with shardwire.serve({"books": tokens}) as server, shardwire.connect(server.endpoint) as source:
        assert source.locate(42) == [Origin("books", "3.bin", 1)]
        assert source.split_by_source()[3].windows(1).locate(0) == [
            Origin("books", "3.bin", 0, (0, 1))
        ]


def test_rows_that_where_left_out_still_count(tmp_path):
    spec = {"paths": str(write_parts(tmp_path, numbered(0, 90), 3)), "where": "id in (4, 29, 75)"}
    with shardwire.serve({"rows": spec}) as server:
        for source in shardwire.open(**spec), shardwire.connect(server.endpoint):
            origins = [origin for at in range(3) for origin in source.locate(at)]
            assert [origin.record for origin in origins] == [4, 29, 15]
            rows = [pq.read_table(tmp_path / Path(o.file)).to_pylist()[o.record] for o in origins]
            assert rows == list(source)


def run(source, steps, ranks, **options):
    """Returns the plan of rank 0, and the records of each step over all ranks."""
    plans = [Plan(source, epochs=None, rank=r, world_size=ranks, **options) for r in range(ranks)]
    batches = [np.concatenate([plan[k][plan.valid(k)] for plan in plans]) for k in range(steps)]
    return plans[0], [source.get_batch(batch) for batch in batches]


@settings(max_examples=40)
@given(
    stack=st.sampled_from(list(STACKS)),
    shuffle=st.sampled_from([True, False, "blocks"]),
    tail=st.sampled_from(["pad", "exact", "fill", "drop"]),
    batch_size=st.integers(1, 7),
    ranks=st.integers(1, 3),
    first=st.integers(0, 12),
    count=st.integers(0, 12),
)
def test_explain_lists_what_all_ranks_read(
    web, code, stack, shuffle, tail, batch_size, ranks, first, count
):
    source = STACKS[stack](web, code)
    if stack in ("mixed", "staged", "sections"):
        shuffle = bool(shuffle)
    options = {"seed": 5, "shuffle": shuffle, "tail": tail, "batch_size": batch_size}
    plan, steps = run(source, first + count, ranks, **options)
    before, after = json.loads(json.dumps([plan.state(first), plan.state(first + count)]))
    assert places(shardwire.explain(source, before, after)) == flat(steps[first:])


def test_explain_spans_a_change_of_ranks_and_reads_no_record(web, code):
    source = shardwire.mix([web, code], shuffle="blocks")
    plan, early = run(source, 3, 2, batch_size=4)
    later, late = run(source, 9, 3, batch_size=5, state=plan.state(3), tail="drop")
    fetched = source.stats()["records"]
    origins = shardwire.explain(source, plan.state(1), later.state(5))
    assert places(origins) == flat(early[1:] + late[:5])
    assert source.stats()["records"] == fetched
    with pytest.raises(ConfigError, match="dropped different numbers"):
        shardwire.explain(source, plan.state(1), later.state(9))


@pytest.mark.parametrize("shuffle", [True, False, "blocks"])
def test_explain_follows_a_run_whose_data_grew(tmp_path, shuffle):
    plan, early = run(corpus(tmp_path, [30]), 12, 1, batch_size=3, shuffle=shuffle)
    source = corpus(tmp_path, [30, 20])
    options = {"shuffle": shuffle, "state": plan.state(12), "check_data": "grown"}
    later, late = run(source, 20, 2, batch_size=2, **options)

    def explained(before, after):
        return places(shardwire.explain(source, before, after, check_data="grown"))

    assert explained(plan.state(1), plan.state(12)) == flat(early[1:])
    assert explained(plan.state(11), later.state(9)) == flat(early[11:] + late[:9])
    assert places(shardwire.explain(source, later.state(0), later.state(20))) == flat(late)
    with pytest.raises(ConfigError, match="at which step"):
        explained(plan.state(11), later.state(20))


def test_explain_refuses_states_that_do_not_belong_together(web, code):
    plan = Plan(web, 4)
    for source, before, after, message in [
        (web, plan.state(3), plan.state(1), "swap them"),
        (web, plan.state(1), Plan(web, 4, seed=1).state(3), "seed=1"),
        (code, plan.state(1), plan.state(3), "53 records"),
        (web, {"loader": plan.state(1)}, plan.state(3), "whole dict"),
        (web, plan.state(1), 7, "must be the dict"),
        (plan, plan.state(1), plan.state(3), "Expected a source"),
    ]:
        with pytest.raises(ConfigError, match=message):
            shardwire.explain(source, before, after)
