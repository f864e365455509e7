import pytest
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

from shardwire import ConfigError, Plan


def test_a_ranks_plan_is_not_dealt_out_to_the_ranks_again():
    loader = DataLoader(range(16), batch_sampler=Plan(16, 1, world_size=2))
    assert len(list(loader)) == 8
    with pytest.raises(ConfigError, match="deal this rank's batches out"):
        list(prepare_data_loader(loader, num_processes=2, process_index=0))
