"""One rank of a recipe from docs/training.md, with a model that notes what it is trained on.

Usage: run_recipe.py HEADING ENDPOINT LENGTH CHECKPOINTS TRACE [STEPS_BEFORE_SIGKILL]
"""

import json
import os
import re
import signal
import sys
from pathlib import Path

import torch

import shardwire
from support.shards import index_of

PAGE = Path(__file__).parents[3] / "docs" / "training.md"


def decode(record):
    return {"index": index_of(record)}


class Model(torch.nn.Module):
    def __init__(self, note):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.note = note

    def forward(self, index):
        self.note(index.tolist())
        return {"loss": (self.weight * index).mean()}


def lightning_module(model):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model
            self.validated = []

        def training_step(self, batch):
            return self.model(**batch)

        def validation_step(self, batch):
            self.validated.append(self.current_epoch)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    return Module()


def main(heading, endpoint, length, folder, trace, steps_before_kill=None):
    batches = []

    def note(indices):
        if steps_before_kill and len(batches) == int(steps_before_kill):
            torch.distributed.barrier()  # the other rank has finished its step too
            os.kill(os.getpid(), signal.SIGKILL)
        batches.append(indices)
        Path(trace, f"rank-{os.environ['RANK']}.json").write_text(json.dumps(batches))

    model = Model(note)
    names = {
        "source": shardwire.connect(endpoint, "train")[: int(length)].map(decode),
        "folder": folder,
        "devices": int(os.environ["WORLD_SIZE"]),
        "model": lightning_module(model) if heading == "Lightning" else model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
    }
    recipe = re.search(rf"^## {heading}\n.*?```python\n(.*?)```", PAGE.read_text(), re.M | re.S)
    exec(recipe[1], names)


if __name__ == "__main__":
    os.environ["ACCELERATE_USE_CPU"] = "true"  # or else ranks without a GPU would not join up
    main(*sys.argv[1:])
