"""`DataLoader.skip`, and damaged records in a loader."""

import itertools

import pytest

import shardwire
from shardwire import ConfigError, CorruptDataError, Plan, ShardwireError
from shardwire.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

every_mode = pytest.mark.parametrize(
    "mode",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["inline", "workers", "persistent"],
)


def flat(lists):
    return [each for some in lists for each in some]


def write_numbers(folder, damaged=()):
    path = folder / "numbers.jsonl"
    path.write_bytes(b"".join(b"{\n" if at in damaged else b"%d\n" % at for at in range(40)))
    return path


@pytest.fixture
def numbers(tmp_path):
    return shardwire.open(write_numbers(tmp_path))


def planned(source, batch_size=4, **options):
    return [batch.tolist() for batch in Plan(source, batch_size, epochs=4, **options)]


def read(batches, count=None):
    return [batch.tolist() for batch in itertools.islice(batches, count)]


@every_mode
def test_a_pass_goes_on_after_the_skipped_batches(numbers, mode):
    expected = planned(numbers)
    with DataLoader(numbers, 4, **mode) as loader:
        loader.skip(1)
        batches = iter(loader)
        assert read(batches, 2) == expected[1:3]
        loader.skip(2)
        loader.skip(0)
        loader.skip(1)
        assert loader.state_dict() == Plan(numbers, 4).state(6)
        assert read(batches, 2) == expected[6:8]
        loader.skip(5)
        assert read(batches) == []
        saved = loader.state_dict()
        assert read(loader) == expected[13:20]
    resumed = DataLoader(numbers, 2)
    resumed.load_state_dict(saved)
    assert flat(read(resumed)) == flat(expected[13:20])


def test_skipping_reads_nothing_and_counts_steps_of_all_ranks(numbers):
    loader = DataLoader(numbers, 3, rank=1, world_size=2)
    loader.skip(7 * 10**9 + 2)
    assert (loader.epoch, loader.state_dict()["offset"]) == (10**9, 12)
    assert numbers.stats()["records"] == 0


@pytest.mark.parametrize("options", [{"rewind": True}, {"shuffle": False}])
def test_a_loader_that_starts_again_still_honours_a_skip(numbers, options):
    expected = planned(numbers, shuffle=options.get("shuffle", True))
    loader = DataLoader(numbers, 4, **options)
    batches = iter(loader)
    next(batches)
    loader.skip(2)
    assert read(batches, 1) == expected[3:4]
    assert read(loader, 1) == expected[:1]
    loader.skip(3)
    assert read(loader) == expected[4:10]


@pytest.mark.parametrize(("saved", "skipped"), [(7, 2), (7, 3), (7, 16), (10, 4)])
def test_set_epoch_does_not_undo_a_skip(numbers, saved, skipped):
    loader, seen = DataLoader(numbers, 4), []
    loader.load_state_dict(Plan(numbers, 4).state(saved))
    loader.skip(skipped)
    for epoch in range(4):
        loader.set_epoch(epoch)
        seen += read(loader)
    assert seen == planned(numbers)[saved + skipped :]


def test_a_skip_after_the_data_grew_keeps_the_epochs_order(numbers, tmp_path):
    saved = Plan(numbers, 4).state(3)
    (tmp_path / "other.jsonl").write_bytes(b"".join(b"%d\n" % at for at in range(40, 60)))
    grown = shardwire.open(tmp_path)
    loader = DataLoader(grown, 4, check_data="grown")
    loader.load_state_dict(saved)
    loader.skip(2)
    assert read(loader) == planned(grown, state=saved, check_data="grown")[2:12]


def test_a_skip_does_not_revive_a_pass_that_is_over(numbers):
    loader = DataLoader(numbers, 4)
    batches = iter(loader)
    next(batches)
    loader.skip(1)
    loader.set_epoch(2)
    loader.skip(1)
    with pytest.raises(ShardwireError, match="pass is over"):
        next(batches)


@pytest.mark.parametrize("batches", [-1, 1.5, "3", None])
def test_skip_takes_a_count(numbers, batches):
    with pytest.raises(ConfigError, match="batches"):
        DataLoader(numbers, 4).skip(batches)


@every_mode
def test_a_batch_that_fails_can_be_skipped(tmp_path, mode):
    source, seen = shardwire.open(write_numbers(tmp_path, {9, 39})), []
    with DataLoader(source, 4, shuffle=False, **mode) as loader:
        batches = iter(loader)
        for count in 2, 6:
            seen += read(batches, count)
            with pytest.raises(CorruptDataError):
                next(batches)
            loader.skip(1)
        assert read(batches) == []
    assert flat(seen) == [*range(8), *range(12, 36)]


@every_mode
def test_damaged_records_are_replaced_in_workers_too(tmp_path, mode):
    source = shardwire.open(write_numbers(tmp_path, {9, 39}), on_damage=lambda error: -1)
    with DataLoader(source, 4, shuffle=False, **mode) as loader:
        assert flat(read(loader)) == [*range(9), -1, *range(10, 39), -1]
