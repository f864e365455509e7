"""Fine-tunes a chat model on packed conversations, learning only what the assistant says.

Start it alone or with torchrun. The same command goes on where a killed run left off, on any number
of ranks.
"""

import argparse
import functools
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import shardwire
from shardwire.transformers import Trainer, last_checkpoint


# --- data
def encode(tokenizer, chat):
    render = functools.partial(tokenizer.apply_chat_template, tokenize=False)
    messages, done, ids, mask = chat["messages"], "", [], []
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = render(messages[:turn], add_generation_prompt=True)
            for text, learned in (prompt, False), (render(messages[: turn + 1]), True):
                if not text.startswith(done):
                    raise ValueError("This model's chat template rewrites earlier turns.")
                new = tokenizer.encode(text[len(done) :], add_special_tokens=False)
                done, ids, mask = text, ids + new, mask + [learned] * len(new)
    return {"input_ids": ids, "label_mask": mask}


def make_packs(paths, tokenizer, length):
    chats = shardwire.open(paths).map(functools.partial(encode, tokenizer))
    return chats.packed(length, lengths=[len(chat["input_ids"]) for chat in chats])
    # --- end of data


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", help='JSONL or Parquet, with "messages" of a role and content')
    parser.add_argument("--output", type=Path, required=True, help="resumed if it has checkpoints")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=1024, help="of a pack, in tokens")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--global-batch-size", type=int, default=2, help="packs, over all ranks")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    args = parser.parse_args()

    ranks = int(os.environ.get("WORLD_SIZE", 1))
    settings = TrainingArguments(
        args.output,
        per_device_train_batch_size=max(args.global_batch_size // ranks, 1),
        num_train_epochs=args.epochs,
        seed=0,
        logging_steps=1,
        save_steps=args.save_every,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
    )
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    # --- data
    packs = make_packs(args.chats, tokenizer, args.length)
    trainer = Trainer(model, settings, train_dataset=packs, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=last_checkpoint(args.output))
    # --- end of data
    trainer.save_model()


if __name__ == "__main__":
    main()
