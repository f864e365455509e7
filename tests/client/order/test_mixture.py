"""By default a plan reads a mix in its own order, and each epoch goes on where the last ended."""

import asyncio
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwire
from shardwire import ConfigError, Plan


@pytest.fixture(scope="module")
def endless(parts):
    """The records of a mix that is long enough to need no second epoch."""
    return list(shardwire.mix(parts, [3, 1], length=400))


def flat(batches):
    return [record for batch in batches for record in batch]


def test_batches_keep_the_weights_and_three_epochs_see_every_record(parts, mixed):
    batches = list(mixed.stream(Plan(mixed, 8, epochs=3)))
    assert {sum(record[:1] == b"w" for record in batch) for batch in batches} == {6}
    assert sorted(flat(batches)) == sorted(flat(parts))


def test_it_goes_on_however_the_plan_is_read(mixed, endless):
    source = pickle.loads(pickle.dumps(mixed.map(bytes.upper).map(bytes.lower)))
    plan = Plan(source, 16, epochs=3)

    async def awaited():
        return [await source.aget_batch(batch) for batch in plan]

    async def streamed():
        return [batch async for batch in source.astream(plan)]

    for batches in (
        source.stream(plan),
        map(source.get_batch, plan),
        (source.__getitems__(batch.tolist()) for batch in plan),
        ([source[index] for index in batch] for batch in plan),
        asyncio.run(awaited()),
        asyncio.run(streamed()),
    ):
        assert flat(batches) == endless[:120]


def test_a_mix_is_still_a_sequence_of_its_length(mixed, endless):
    assert (list(mixed), mixed[-1], mixed.get_batch([-1, 40])) == (
        endless[:40],
        endless[39],
        endless[39:41],
    )
    for beyond in (lambda: mixed[40], lambda: mixed.select([40]), lambda: mixed[:].get_batch([40])):
        with pytest.raises(IndexError):
            beyond()


def test_unshuffled_epochs_repeat(mixed, endless):
    assert flat(mixed.stream(Plan(mixed, 8, shuffle=False, epochs=2))) == endless[:40] * 2


runs = st.tuples(
    st.integers(1, 7),
    st.integers(1, 4),
    st.sampled_from(["pad", "exact", "fill", "drop"]),
    st.integers(0, 15),
)


@given(runs=st.lists(runs, min_size=1, max_size=4))
def test_any_chain_of_resumes_skips_no_record_and_counts_them_all(mixed, endless, runs):
    state, read = None, []
    for batch_size, world_size, tail, steps in runs:
        layout = {"world_size": world_size, "tail": tail, "epochs": 10, "state": state}
        plans = [Plan(mixed, batch_size, rank=r, **layout)[:steps] for r in range(world_size)]
        steps = range(len(plans[0]))
        read += mixed.get_batch(flat(plan[k][plan.valid(k)] for k in steps for plan in plans))
        state = plans[0].state(len(plans[0]))
        assert state["order"] == "mixture-1"
        assert read == endless[: len(read)]
        web = sum(record[:1] == b"w" for record in read)
        assert mixed.counts(state["records_seen"]) == [web, len(read) - web]


def test_its_state_is_refused_by_what_is_no_mix(mixed):
    state = Plan(mixed, 8).state(1)
    with pytest.raises(ConfigError, match="from the mix itself"):
        Plan(40, state=state)
    with pytest.raises(ConfigError, match="shuffle=True"):
        Plan(mixed, shuffle=False, state=state)
