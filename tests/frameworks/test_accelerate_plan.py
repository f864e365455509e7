import pytest
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

from shardwire import ConfigError, Plan


def prepared(plan, rank):
    loader = DataLoader(range(16), batch_sampler=plan)
    return prepare_data_loader(loader, num_processes=2, process_index=rank)


def test_a_plan_is_dealt_out_to_ranks_only_once():
    read = [int(i) for rank in (0, 1) for batch in prepared(Plan(16, 4), rank) for i in batch]
    assert sorted(read) == list(range(16))
    with pytest.raises(ConfigError, match="deal this rank's batches out"):
        list(prepared(Plan(16, 4, world_size=2), 0))
