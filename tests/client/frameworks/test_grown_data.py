import pytest

import shardwire
from support.shards import write_bag


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grown")
    paths = [
        write_bag(folder / f"{first}.bag", [b"%d" % at for at in range(first, first + 40)])
        for first in (0, 40, 80)
    ]
    return [shardwire.open(paths[:count]).map(int) for count in (1, 2, 3)]


@pytest.mark.parametrize(("shuffle", "workers"), [(True, 2), ("blocks", 0), (False, 0)])
def test_a_loader_takes_new_shards_into_its_epoch(history, shuffle, workers):
    pytest.importorskip("torch")
    seen, state = [], None
    for source, size in zip(history, (4, 7, 5), strict=True):
        loader = shardwire.torch.DataLoader(
            source, size, shuffle, check_data="grown", num_workers=workers, collate_fn=list
        )
        if state:
            loader.load_state_dict(state)
        batches = iter(loader)
        seen += next(batches) + next(batches)
        state = loader.state_dict()
        if source is not history[-1]:
            loader.close()
    seen += [at for batch in batches for at in batch]
    assert sorted(seen) == sorted(at for batch in loader for at in batch) == list(range(120))
    loader.close()


def test_grain_takes_new_shards_but_not_from_a_workers_state(history):
    pytest.importorskip("grain")
    old, new = (
        iter(shardwire.grain.dataset(each, shardwire.Plan(each, 8, epochs=1, check_data="grown")))
        for each in history[:2]
    )
    seen = next(old)
    with pytest.raises(shardwire.ConfigError, match="take in new records alike"):
        new.set_state({**old.get_state(), "worker": {"index": 0}})
    new.set_state(old.get_state())
    seen += next(new)
    within = new.get_state()
    assert sorted(seen + [at for batch in new for at in batch]) == list(range(80))
    assert shardwire.grain.plan_state([within, new.get_state()]) == new.get_state()
    old.close()
    new.close()
