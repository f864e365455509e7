"""Packs and buckets in the torch loader, and in small real models."""

import numpy as np
import pytest
import torch
import transformers

import shardwire
from shardwire import ConfigError
from shardwire.torch import DataLoader
from shardwire.transformers import Trainer, collate_packed
from support.token_files import write_megatron

LENGTHS = [5, 20, 11, 32, 2, 17, 9, 14, 3, 26]
MODELS = {
    "llama": lambda: transformers.LlamaConfig(
        hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    ),
    "gpt2": lambda: transformers.GPT2Config(
        n_embd=16, n_layer=2, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    ),
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("documents"), np.random.default_rng(0)
    path = write_megatron(folder / "a", [random.integers(0, 50, n) for n in LENGTHS])
    (random.random(sum(LENGTHS)) < 0.7).tofile(folder / "a.mask")
    return shardwire.open(path, label_mask_paths=folder / "a.mask")


def model_of(name="llama", attention="sdpa"):
    torch.manual_seed(0)
    config = MODELS[name]()
    config.vocab_size, config.initializer_range = 50, 0.5  # so that context changes the loss
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def loss_apart(model, documents):
    total = count = 0
    for record in documents:
        ids, mask = torch.tensor(record["input_ids"].tolist()), torch.tensor(record["label_mask"])
        logits = model(input_ids=ids[None]).logits[0, :-1]
        losses = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[mask[1:]]
        total, count = total + losses.sum().item(), count + len(losses)
    return pytest.approx(total / count, rel=1e-5)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", MODELS)
def test_a_packed_batch_has_the_loss_of_its_documents_run_apart(documents, name, attention):
    model, batch = model_of(name, attention), collate_packed(list(documents.packed(32)))
    assert model(**batch).loss.item() == loss_apart(model, documents)
    leaking = model(input_ids=batch["input_ids"], labels=batch["labels"])
    assert leaking.loss.item() != loss_apart(model, documents)


def test_a_packed_batch_is_what_the_flattening_collator_makes(documents):
    pack = documents[:3].map(lambda record: record["input_ids"]).packed(36, lengths=LENGTHS[:3])[0]
    stock = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    expected = stock([{"input_ids": documents[at]["input_ids"].tolist()} for at in (1, 2, 0)])
    batch = collate_packed([pack])
    assert batch.pop("use_cache") is False
    torch.testing.assert_close(batch, dict(expected))


def first_loss(source, folder, batch_size, **options):
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=batch_size,
        max_steps=1,
        save_strategy="no",
        use_cpu=True,
    )
    return Trainer(model_of(), args, train_dataset=source, **options).train().training_loss


@pytest.mark.parametrize("collator", [None, collate_packed])
def test_the_trainer_keeps_packed_documents_apart(documents, tmp_path, collator):
    packs = documents.packed(32)
    loss = first_loss(packs, tmp_path, len(packs), data_collator=collator)
    assert loss == loss_apart(model_of(), documents)


def test_the_trainer_refuses_a_collator_that_ignores_borders(documents, tmp_path):
    collator = transformers.DataCollatorWithFlattening()
    with pytest.raises(ConfigError, match="attend to each other"):
        first_loss(documents.packed(32), tmp_path, 2, data_collator=collator)


@pytest.mark.parametrize("collator", [None, collate_packed])
def test_the_trainer_refuses_packs_for_a_model_without_positions(documents, tmp_path, collator):
    config = transformers.BloomConfig(vocab_size=50, hidden_size=16, n_layer=1, n_head=2)
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = Trainer(transformers.BloomForCausalLM(config), args, collator, documents.packed(32))
    with pytest.raises(ConfigError, match="takes no position_ids"):
        next(iter(trainer.get_train_dataloader()))


@pytest.mark.parametrize("masked", [False, True])
def test_the_trainer_labels_the_tokens_of_unmasked_records_but_not_their_padding(
    documents, tmp_path, masked
):
    def padded(record):
        mask = {"label_mask": [0, 1, 1]} if masked and len(record["input_ids"]) == 5 else {}
        return {"input_ids": [7, 8, 0], "attention_mask": [1, 1, 0], **mask}

    args = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=2, use_cpu=True, report_to=[]
    )
    trainer = Trainer(model_of(), args, train_dataset=documents[:2].map(padded), shuffle=False)
    [batch] = trainer.get_train_dataloader()
    assert batch["labels"].tolist() == [[-100 if masked else 7, 8, -100], [7, 8, -100]]


def test_the_trainer_takes_a_bucket_as_a_batch(documents, tmp_path):
    loss = first_loss(documents.bucketed(batch_size=len(documents)), tmp_path, 1)
    assert loss == loss_apart(model_of(), documents)


def test_records_without_borders_are_refused(documents):
    with pytest.raises(ConfigError, match="boundaries=True"):
        collate_packed([documents.windows(8)[0]])


def test_the_loader_stacks_packs(documents):
    batch = next(iter(DataLoader(documents.packed(32), 2)))
    assert {tensor.shape for tensor in batch.values()} == {(2, 32)}
    assert batch["input_ids"].dtype == batch["position_ids"].dtype == torch.int64


@pytest.mark.parametrize("workers", [0, 1])
def test_the_loader_pads_each_bucket(documents, workers):
    buckets = documents.bucketed(batch_size=3)
    with DataLoader(buckets, shuffle=False, num_workers=workers) as loader:
        for batch, bucket in zip(loader, buckets, strict=True):
            held = batch["attention_mask"].bool()
            assert held.sum(1).tolist() == [len(record["input_ids"]) for record in bucket]
            assert held[0].all()
            assert not batch["label_mask"][~held].any()
            for key in bucket[0]:
                assert batch[key][held].tolist() == [v for record in bucket for v in record[key]]


def test_the_loader_refuses_to_join_buckets(documents):
    with pytest.raises(ConfigError, match="batch size to 1"):
        next(iter(DataLoader(documents.bucketed(64), batch_size=2)))


def test_a_collate_function_gets_the_records_of_one_bucket(documents):
    buckets = documents.bucketed(batch_size=4)
    assert sorted(DataLoader(buckets, collate_fn=len)) == [2, 4, 4]
    assert sorted(DataLoader(buckets.map(len))) == [2, 4, 4]
