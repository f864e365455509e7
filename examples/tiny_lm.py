"""Trains a tiny language model on windows of tokens from a server.

The text is Python's own library, a document for each module and a token for each byte. The token
files are flat arrays, as a tokenizer would leave them, and are served as they are.
"""

import argparse
import itertools
import statistics
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import shardwire
from shardwire.torch import DataLoader

EOS = 256  # the first id that is not a byte
VOCAB_SIZE = 257
CONTEXT = 64  # tokens
WIDTH = 64
SHARDS = 4
REPORT_EVERY = 25  # steps


def write_tokens(folder):
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for shard in range(SHARDS):
        with (folder / f"part-{shard}.npy").open("wb") as file:
            for module in modules[shard::SHARDS]:
                np.array([*module.read_bytes(), EOS], np.uint16).tofile(file)


class TinyModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB_SIZE, WIDTH)
        self.recurrent = nn.GRU(WIDTH, 2 * WIDTH, batch_first=True)
        self.head = nn.Linear(2 * WIDTH, VOCAB_SIZE)

    def forward(self, ids):
        """Scores, at each position, every token that could come next."""
        states, _ = self.recurrent(self.tokens(ids))
        return self.head(states)


def train(model, windows, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    losses = []
    with DataLoader(windows, batch_size=32, seed=0) as loader:
        epochs = itertools.chain.from_iterable(itertools.repeat(loader))
        for step, batch in enumerate(itertools.islice(epochs, steps), start=1):
            ids = batch["input_ids"]
            scores = model(ids[:, :-1])
            loss = nn.functional.cross_entropy(scores.flatten(0, 1), ids[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if step in (1, steps) or step % REPORT_EVERY == 0:
                print(f"step {step}: loss {statistics.mean(losses):.2f}", flush=True)
                losses.clear()


@torch.no_grad()
def complete(model, prompt, length=200):
    ids = list(prompt.encode())
    while len(ids) < length:
        scores = model(torch.tensor([ids[-CONTEXT:]]))[0, -1, :EOS]
        ids.append(torch.multinomial((scores / 0.7).softmax(0), 1).item())
    return bytes(ids).decode(errors="replace")


def main():
    parser = argparse.ArgumentParser(description="Trains a tiny language model on served tokens.")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = TinyModel()
    with tempfile.TemporaryDirectory() as folder:
        write_tokens(Path(folder))
        dataset = {"paths": f"{folder}/part-*.npy", "vocab_size": VOCAB_SIZE, "eos_token_id": EOS}
        with (
            shardwire.serve({"text": dataset}, cache_dir=folder) as server,
            shardwire.connect(server.endpoint, "text") as documents,
        ):
            print(f"{len(documents)} documents, {documents.num_tokens:,} tokens")
            # One token more than the context, since each token is the target of the one before.
            train(model, documents.windows(CONTEXT + 1), args.steps)
    print(complete(model, "def "))


if __name__ == "__main__":
    main()
