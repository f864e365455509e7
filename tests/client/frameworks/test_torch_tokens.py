import numpy as np
import pytest
import torch

import shardwire
from shardwire.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("error::UserWarning:torch.utils.data._utils.collate")


def write(folder, ids, dtype, mask=None):
    """Returns the arguments of `open`."""
    folder.mkdir(exist_ok=True)
    np.array(ids, dtype).tofile(folder / "a.npy")
    dataset = {"paths": str(folder / "a.npy"), "dtype": dtype, "eos_token_id": 0}
    if mask is not None:
        np.array(mask, bool).tofile(folder / "a.mask")
        dataset["label_mask_paths"] = [str(folder / "a.mask")]
    return dataset


@pytest.mark.parametrize(
    ("dtype", "largest", "workers"), [("uint8", 255, 0), ("uint16", 65535, 1), ("uint32", 99999, 0)]
)
def test_windows_become_tensors_that_an_embedding_and_a_loss_take(
    tmp_path, dtype, largest, workers
):
    ids, mask = [[1, largest, 0, 2], [3, 4, largest, 0]], [[0, 1, 1, 0], [1, 1, 1, 0]]
    with (
        shardwire.serve({"text": write(tmp_path, ids, dtype, mask)}) as server,
        shardwire.connect(server.endpoint) as source,
    ):
        (batch,) = DataLoader(source.windows(4), 2, shuffle=False, num_workers=workers)
    assert {key: (value.dtype, value.tolist()) for key, value in batch.items()} == {
        "input_ids": (torch.int64, ids),
        "label_mask": (torch.bool, mask),
    }
    model = torch.nn.Sequential(torch.nn.Embedding(largest + 1, 2), torch.nn.Linear(2, largest + 1))
    targets = batch["input_ids"].masked_fill(~batch["label_mask"], -100)
    assert torch.nn.functional.cross_entropy(model(batch["input_ids"]).mT, targets).isfinite()


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_windows_of_other_types_and_without_masks_share_a_batch(tmp_path, order):
    ids, masks = [[7, 0], [70000, 0]], [[True, True], [False, True]]
    plain = shardwire.open(**write(tmp_path / "plain", ids[0], "uint8"))
    masked = shardwire.open(**write(tmp_path / "masked", ids[1], "uint32", masks[1]))
    both = shardwire.concat([plain.windows(2), masked.windows(2)]).select(order)
    (batch,) = DataLoader(both, 2, shuffle=False)
    assert batch["input_ids"].tolist() == [ids[i] for i in order]
    assert batch["label_mask"].tolist() == [masks[i] for i in order]


def test_labels_from_a_map_are_widened_and_other_fields_are_left_to_torch(tmp_path):
    def shift(window):
        ids = window["input_ids"]
        return {"input_ids": ids[:-1], "labels": ids[1:], "pixels": np.ones(2, np.uint8)}

    windows = shardwire.open(**write(tmp_path, [5, 6, 0], "uint16")).windows(3)
    (batch,) = DataLoader(windows.map(shift), 1)
    assert {key: (value.dtype, value.tolist()) for key, value in batch.items()} == {
        "input_ids": (torch.int64, [[5, 6]]),
        "labels": (torch.int64, [[6, 0]]),
        "pixels": (torch.uint8, [[1, 1]]),
    }


@pytest.mark.parametrize("workers", [0, 1])
def test_ragged_documents_are_refused_with_the_two_ways_out(tmp_path, workers):
    documents = shardwire.open(**write(tmp_path, [5, 0, 6, 7, 8, 0], "uint16"))
    with (
        DataLoader(documents, 2, num_workers=workers) as loader,
        pytest.raises(shardwire.ConfigError, match=r"2 to 4 tokens.*windows.*collate_fn"),
    ):
        list(loader)
    (batch,) = DataLoader(documents, 2, shuffle=False, collate_fn=list)
    assert [record["input_ids"].tolist() for record in batch] == [[5, 0], [6, 7, 8, 0]]
