"""Pretrains a small Llama on two tokenized corpora, mixed in stages. Start it with torchrun.

The same command goes on where a killed run left off, on any number of ranks.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import shardwire
from shardwire.torch import DataLoader
from shardwire.transformers import collate_packed


# --- data
def make_loaders(tokens, length, packs, batch_size):
    train, held_out = {}, []
    for name in "web", "code":
        documents, validation = shardwire.open(f"{tokens}/{name}").split([0.98, 0.02], seed=0)
        train[name] = documents.packed(length, cut=True)  # no padding
        held_out.append(validation.packed(length))  # every token
    late = packs // 4
    stages = [(packs - late, {"web": 9, "code": 1}), (late, {"web": 1, "code": 1})]
    mixed = shardwire.mix(train, stages=stages, seed=0)
    once = {"shuffle": False, "tail": "exact"}  # a rank's last batch may be empty
    return (
        DataLoader(mixed, batch_size, collate_fn=collate_packed),
        DataLoader(shardwire.concat(held_out), batch_size, collate_fn=collate_packed, **once),
    )
    # --- end of data


def count_labels(batch):
    return (batch["labels"] != -100).sum()


def save(path, parts):
    """Replaces the file in one step, so a kill leaves either the old checkpoint or the new."""
    with open(f"{path}.partial", "wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


@torch.no_grad()
def evaluate(model, loader):
    """Returns the sum of the losses over all ranks, and the number of tokens that it covers."""
    totals = torch.zeros(2, dtype=torch.float64)
    for batch in filter(None, loader):
        totals[0] += model(**batch, num_items_in_batch=1).loss
        totals[1] += count_labels(batch)
    dist.all_reduce(totals)
    return totals.tolist()


def train(args):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    report = print if rank == 0 else lambda *_, **__: None
    batch_size = max(args.global_batch_size // ranks, 1)
    loader, validation = make_loaders(args.tokens, args.length, args.packs, batch_size)

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=args.vocab_size, num_hidden_layers=2, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint).items():
            parts[name].load_state_dict(state)
    parallel_model = torch.nn.parallel.DistributedDataParallel(model)

    for _ in range(loader.epoch, 1):  # one pass, unless the checkpoint is from its end
        for step, batch in enumerate(loader, start=1):
            labels = count_labels(batch)
            dist.all_reduce(labels)  # so that every token of the step weighs the same
            loss = parallel_model(**batch, num_items_in_batch=labels / ranks).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if rank == 0 and step % args.save_every == 0:
                save(args.checkpoint, parts)
                report(f"{loader.state_dict()['records_seen']} packs: loss {loss:.2f}", flush=True)
    if rank == 0:
        save(args.checkpoint, parts)

    loss, labels = evaluate(model.eval(), validation)
    report(f"validation loss {loss / labels:.3f} on {labels:.0f} tokens")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", help="the folder with the prefixes `web` and `code`")
    parser.add_argument("--checkpoint", type=Path, required=True, help="resumed if it exists")
    parser.add_argument("--vocab-size", type=int, default=50257, help="GPT-2's by default")
    parser.add_argument("--length", type=int, default=256, help="of a pack, in tokens")
    parser.add_argument("--packs", type=int, default=2000, help="in the whole run")
    parser.add_argument("--global-batch-size", type=int, default=4, help="packs, over all ranks")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    args = parser.parse_args()

    args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    dist.init_process_group("gloo")
    try:
        train(args)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
