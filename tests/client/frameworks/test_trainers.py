"""The recipes run on real ranks. Other ways to resume run in this process, where a change of
batch size stands in for one of world size: a trainer sees either as a new length of the loader.
"""

import functools
import json
import pickle
import signal
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

import shardwire
from client.frameworks.loopback_torchrun import run_ranks
from client.frameworks.run_recipe import Model, decode, lightning_module
from shardwire.lightning import ExactResume
from shardwire.torch import DataLoader
from shardwire.transformers import Trainer

RECIPE = Path(__file__).with_name("run_recipe.py")
LENGTH = 40
EPOCHS = 3

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def batches_of(plan):
    return [indices.tolist() for indices in plan]


def read_traces(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.iterdir())]


@pytest.mark.parametrize(
    ("heading", "saved_step"),
    [("Lightning", 10), ("Accelerate", 12), ("Hugging Face Trainer", 10)],
)
def test_recipe_killed_on_two_ranks_resumes_exactly_on_one(server, tmp_path, heading, saved_step):
    length, steps = 101, 13  # an epoch on two ranks has 7 steps, the last of them padded
    before, after = tmp_path / "before", tmp_path / "after"
    before.mkdir()
    after.mkdir()
    arguments = [RECIPE, heading, server.endpoint, length, tmp_path / "checkpoints"]

    _, output = run_ranks(2, *arguments, before, steps)
    assert signal.SIGKILL.name in output, output
    plans = [shardwire.Plan(length, 8, epochs=EPOCHS, rank=r, world_size=2) for r in (0, 1)]
    assert read_traces(before) == [batches_of(plan[:steps]) for plan in plans]

    status, output = run_ranks(1, *arguments, after)
    assert status == 0, output
    rest = shardwire.Plan(length, 8, epochs=EPOCHS, state=plans[0].state(saved_step))
    assert read_traces(after) == [batches_of(rest)]


@pytest.fixture
def dataset(remote):
    return remote[:LENGTH].map(decode)


def planned(batch_size, after=0):
    """The batches that follow `after` batches of 4 records."""
    state = shardwire.Plan(LENGTH, 4, epochs=EPOCHS).state(after)
    return batches_of(shardwire.Plan(LENGTH, batch_size, epochs=EPOCHS, state=state))


def fit(
    dataset, batch_size, checkpoints=None, resume=None, validate=False, fail_at=None, **settings
):
    """Returns the batches that Lightning trained on, and its trainer. Takes loaders too."""
    batches = []

    def note(indices):
        if len(batches) == fail_at:
            raise ZeroDivisionError
        batches.append(indices)

    trainer = lightning.Trainer(
        **{"max_epochs": EPOCHS, **settings},
        accelerator="cpu",
        callbacks=checkpoints,
        enable_checkpointing=checkpoints is not None,
        enable_model_summary=False,
        enable_progress_bar=False,
        logger=False,
        num_sanity_val_steps=0,
    )
    loader = DataLoader(dataset, batch_size) if batch_size else dataset
    validation = DataLoader(dataset[:1], batch_size=1) if validate else None
    trainer.fit(lightning_module(Model(note)), loader, validation, ckpt_path=resume)
    return batches, trainer


def keep_all(folder, **when):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("limit", [{}, {"max_steps": 1000}])
@pytest.mark.parametrize(
    ("when", "step"),
    [
        ({"every_n_train_steps": 17}, 17),
        ({"every_n_train_steps": 20}, 20),
        ({"save_on_train_epoch_end": True}, 20),
    ],
    ids=["mid-epoch", "last batch", "epoch's end"],
)
def test_lightning_resumes_exactly_from_any_checkpoint(
    dataset, tmp_path, when, step, limit, validate
):
    batches, _ = fit(dataset, 4, keep_all(tmp_path, **when), validate=validate, **limit)
    assert batches == planned(4)
    for batch_size in (3, 4, 9):
        resume = tmp_path / f"step={step}.ckpt"
        batches, trainer = fit(dataset, batch_size, resume=resume, validate=validate, **limit)
        assert batches == planned(batch_size, after=step)
        assert trainer.optimizers[0].param_groups[0]["lr"] == 0.5**EPOCHS
        if validate:
            assert trainer.lightning_module.validated == list(range(step // 10, EPOCHS))


@pytest.mark.parametrize("step", [15, 20])
def test_lightning_resumes_exactly_from_a_checkpoint_of_validation(dataset, tmp_path, step):
    fit(dataset, 4, keep_all(tmp_path), validate=True, val_check_interval=0.5)
    resume = tmp_path / f"step={step}.ckpt"
    batches, _ = fit(dataset, 9, resume=resume, validate=True, val_check_interval=0.5)
    assert batches == planned(9, after=step)


def test_lightning_finishes_the_epoch_that_max_steps_interrupted(dataset, tmp_path):
    _, trainer = fit(dataset, 4, max_steps=23)
    trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    assert fit(dataset, 3, resume=tmp_path / "stopped.ckpt")[0] == planned(3, after=23)


@pytest.mark.parametrize("step", [4, 6])
def test_lightning_starts_a_new_epoch_after_limit_train_batches(dataset, tmp_path, step):
    checkpoints = keep_all(tmp_path, every_n_train_steps=step)
    batches, _ = fit(dataset, 4, checkpoints, limit_train_batches=3)
    assert batches == [batch for k, batch in enumerate(planned(4)) if k % 10 < 3]
    resume = tmp_path / f"step={step}.ckpt"
    assert fit(dataset, 4, resume=resume, limit_train_batches=3)[0] == batches[step:]


def test_lightning_resumes_a_resumed_run(dataset, tmp_path):
    fit(dataset, 4, keep_all(tmp_path / "a", every_n_train_steps=12))
    checkpoints = keep_all(tmp_path / "b", every_n_train_steps=14)
    fit(dataset, 8, checkpoints, resume=tmp_path / "a" / "step=12.ckpt")
    assert fit(dataset, 3, resume=tmp_path / "b" / "step=14.ckpt")[0] == planned(3, after=16)


@pytest.mark.parametrize("step", [13, 19])
def test_lightning_trains_again_on_the_batch_that_failed(dataset, tmp_path, step):
    with pytest.raises(ZeroDivisionError):
        fit(dataset, 4, OnExceptionCheckpoint(tmp_path, "failed"), fail_at=step)
    assert fit(dataset, 4, resume=tmp_path / "failed.ckpt")[0] == planned(4, after=step)


@pytest.mark.parametrize("step", [10, 13])
def test_lightning_trains_on_a_batch_that_failed_on_its_way_to_the_device(
    dataset, tmp_path, monkeypatch, step
):
    def transfer(module, batch, loader):
        return batch if 1 / (module.global_step - step) else None

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("lightning.LightningModule.on_after_batch_transfer", transfer)
        fit(dataset, 4, OnExceptionCheckpoint(tmp_path, "failed"))
    assert fit(dataset, 4, resume=tmp_path / "failed.ckpt")[0] == planned(4, after=step)


@pytest.mark.parametrize("step", [5, 8])
def test_lightning_goes_on_through_a_fixed_order_in_short_epochs(dataset, tmp_path, step):
    def run(**settings):
        loader = DataLoader(dataset, 4, shuffle=False)
        next(iter(loader))
        batches, _ = fit(loader, None, limit_train_batches=4, **settings)
        assert len(list(loader)) == 8  # a pass ends with its epoch again
        return batches

    expected = batches_of(shardwire.Plan(LENGTH, 4, shuffle=False, epochs=2)[:12])
    assert run(checkpoints=keep_all(tmp_path, every_n_train_steps=step)) == expected
    assert run(resume=tmp_path / f"step={step}.ckpt") == expected[step:]


def test_lightning_keeps_its_count_of_epochs_that_were_not_the_loaders(dataset, tmp_path):
    def run(**settings):
        return fit(DataLoader(dataset, 4, shuffle=False), None, **settings)[0]

    run(limit_train_batches=2, checkpoints=keep_all(tmp_path))
    rest = batches_of(shardwire.Plan(LENGTH, 4, shuffle=False)[4:])
    assert run(resume=tmp_path / "step=4.ckpt") == rest


def test_lightning_resumes_a_mix_from_a_module_that_reloads_it(remote, tmp_path):
    def mixed(length):
        return shardwire.mix([remote[:50], remote[50:99]], [3, 1], length).map(decode)

    def run(resume=None, **settings):
        seen = []
        module = lightning_module(Model(seen.extend))
        module.train_dataloader = lambda: DataLoader(mixed(20), 4)
        trainer = lightning.Trainer(
            max_epochs=3, reload_dataloaders_every_n_epochs=1, logger=False, **settings
        )
        trainer.fit(module, ckpt_path=resume)
        pickle.dumps(trainer.callbacks[0])
        return seen

    whole = [record["index"] for record in mixed(60)]
    assert run(callbacks=keep_all(tmp_path, every_n_train_steps=7)) == whole
    assert run(tmp_path / "step=7.ckpt", enable_checkpointing=False) == whole[28:]


def test_lightning_restores_several_loaders_after_an_epochs_end(dataset, tmp_path):
    def run(resume=None, **settings):
        seen = []
        module = lightning_module(Model(seen.append))
        module.training_step = lambda both: module.model(torch.cat([b["index"] for b in both]))
        loaders = [DataLoader(dataset, 10, seed=seed) for seed in (0, 1)]
        trainer = lightning.Trainer(max_epochs=3, logger=False, **settings)
        trainer.fit(module, loaders, ckpt_path=resume)
        return seen

    whole = run(callbacks=keep_all(tmp_path))
    assert run(tmp_path / "step=4.ckpt", enable_checkpointing=False) == whole[4:]


def test_lightning_refuses_the_middle_of_an_epoch_without_a_position(dataset, tmp_path):
    stock = torch.utils.data.DataLoader(dataset, 4)
    fit(stock, None, keep_all(tmp_path, every_n_train_steps=5))
    with pytest.raises(shardwire.ConfigError, match="does not hold the position"):
        fit(dataset, 4, resume=tmp_path / "step=5.ckpt")


@pytest.mark.parametrize("shuffle", [False, True])
def test_lightning_validates_on_every_record_after_its_sanity_check(dataset, shuffle):
    batches = []
    module = lightning_module(Model(lambda indices: None))
    module.validation_step = lambda batch: batches.append(batch["index"].tolist())
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(module, DataLoader(dataset), DataLoader(dataset, 4, shuffle=shuffle))
    whole = batches_of(shardwire.Plan(LENGTH, 4, shuffle=shuffle))
    assert batches == whole[:2] + whole


def test_exact_resume_refuses_another_kind_of_loader():
    trainer = lightning.Trainer(callbacks=[ExactResume()], logger=False, enable_checkpointing=False)
    with pytest.raises(shardwire.ConfigError, match="but got list"):
        trainer.fit(lightning_module(Model(print)), [{"index": 0}])


def train(dataset, folder, batch_size, resume=None, kind=Trainer, **settings):
    """Returns the batches that the Hugging Face trainer trained on, and the trainer."""
    batches = []
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=batch_size,
        num_train_epochs=EPOCHS,
        seed=0,
        disable_tqdm=True,
        report_to="none",
        use_cpu=True,
        **settings,
    )
    trainer = kind(Model(batches.append), args, train_dataset=dataset)
    trainer.train(resume and str(resume))
    return batches, trainer


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("step", [13, 17, 20, 30])
def test_hugging_face_resumes_exactly_and_ends_its_schedule_on_time(
    dataset, tmp_path, step, accumulation
):
    assert train(dataset, tmp_path, 4, save_steps=step)[0] == planned(4)
    for batch_size in (1, 4, 9):
        batches, trainer = train(
            dataset,
            tmp_path / "resumed",
            batch_size,
            resume=tmp_path / f"checkpoint-{step}",
            gradient_accumulation_steps=accumulation,
        )
        assert batches == planned(batch_size, after=step)
        assert trainer.state.global_step == trainer.state.max_steps
        assert trainer.lr_scheduler.get_last_lr()[0] == 0


def test_trainers_take_new_records_into_the_epoch(dataset, tmp_path):
    more = shardwire.concat([dataset, dataset[:13]])
    state = shardwire.Plan(dataset, 4, epochs=EPOCHS).state(13)
    rest = shardwire.Plan(more, 4, epochs=EPOCHS, state=state, check_data="grown")
    expected = [(indices % LENGTH).tolist() for indices in rest]
    kind = functools.partial(Trainer, check_data="grown")
    train(dataset, tmp_path, 4, save_steps=13)
    assert train(more, tmp_path / "resumed", 4, tmp_path / "checkpoint-13", kind)[0] == expected
    fit(dataset, 4, [keep_all(tmp_path, every_n_train_steps=13)])
    loader = DataLoader(more, 4, check_data="grown")
    assert fit(loader, None, resume=tmp_path / "step=13.ckpt")[0] == expected


def test_hugging_face_trains_and_resumes_in_block_order(dataset, tmp_path):
    kind = functools.partial(Trainer, shuffle="blocks")
    plan = shardwire.Plan(dataset, 4, shuffle="blocks", epochs=EPOCHS)
    assert train(dataset, tmp_path, 4, kind=kind, save_steps=13)[0] == batches_of(plan)
    batches, _ = train(dataset, tmp_path / "resumed", 9, tmp_path / "checkpoint-13", kind)
    rest = shardwire.Plan(dataset, 9, shuffle="blocks", epochs=EPOCHS, state=plan.state(13))
    assert batches == batches_of(rest)
    assert shardwire.transformers.saved_state(tmp_path / "checkpoint-13") == plan.state(13)


@pytest.mark.parametrize("restore_callbacks", [False, True])
def test_hugging_face_resumes_a_resumed_run(dataset, tmp_path, restore_callbacks):
    settings = {"save_steps": 1, "restore_callback_states_from_checkpoint": restore_callbacks}
    train(dataset, tmp_path / "a", 4, gradient_accumulation_steps=2, **settings)
    train(dataset, tmp_path / "b", 8, resume=tmp_path / "a" / "checkpoint-6", **settings)
    batches, _ = train(dataset, tmp_path / "c", 3, resume=tmp_path / "b" / "checkpoint-8")
    assert batches == planned(3, after=16)


@pytest.mark.parametrize("batch_size", [1, 9])
def test_hugging_face_keeps_max_steps_at_another_batch_size(dataset, tmp_path, batch_size):
    train(dataset, tmp_path, 4, max_steps=13)
    batches, _ = train(dataset, tmp_path, batch_size, tmp_path / "checkpoint-13", max_steps=21)
    assert batches == planned(batch_size, after=13)[:8]
    assert train(dataset, tmp_path, batch_size, tmp_path / "checkpoint-21", max_steps=21)[0] == []


def test_hugging_face_evaluates_on_every_record_of_a_source(dataset, tmp_path):
    batches, trainer = train(dataset, tmp_path, 4, max_steps=1)
    batches.clear()
    trainer.evaluate(dataset)
    assert batches == batches_of(shardwire.Plan(LENGTH, 8, shuffle=False))


def test_hugging_face_passes_over_checkpoints_that_were_cut_short(dataset, tmp_path):
    last_checkpoint = shardwire.transformers.last_checkpoint
    assert last_checkpoint(tmp_path / "absent") is None
    _, trainer = train(dataset, tmp_path, 4, max_steps=12, save_steps=1)
    (tmp_path / "checkpoint-12/trainer_state.json").unlink()
    (tmp_path / "checkpoint-11/trainer_state.json").write_text('{"epoch')
    assert last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-10")
    for state in tmp_path.glob("*/trainer_state.json"):
        state.unlink()
    with pytest.raises(shardwire.ConfigError, match="no whole checkpoint"):
        trainer.train(resume_from_checkpoint=True)


def test_hugging_face_refuses_a_checkpoint_without_a_position(dataset, tmp_path):
    train(dataset, tmp_path, 4, kind=transformers.Trainer, max_steps=1)
    with pytest.raises(shardwire.ConfigError, match="holds no position"):
        train(dataset, tmp_path, 4, resume=tmp_path / "checkpoint-1")


@pytest.mark.parametrize(
    ("hook", "saved"), [("on_step_begin", 3), ("on_optimizer_step", 4), ("on_train_begin", 0)]
)
def test_hugging_face_saves_the_position_of_a_just_in_time_checkpoint(
    dataset, tmp_path, hook, saved
):
    class Preempted(Trainer):
        def train(self, *args):
            (jit,) = [
                each for each in self.callback_handler.callbacks if hasattr(each, "jit_manager")
            ]

            def request(args, state, control, **kwargs):  # as the timer that SIGTERM starts does
                if state.global_step == min(saved, 3):
                    jit.jit_manager.is_checkpoint_requested = True

            self.add_callback(callback := transformers.TrainerCallback())
            setattr(callback, hook, request)
            return super().train(*args)

    train(dataset, tmp_path, 4, kind=Preempted, enable_jit_checkpoint=True)
    batches, _ = train(dataset, tmp_path, 4, resume=tmp_path / f"checkpoint-{saved}")
    assert batches == planned(4, after=saved)


class LanguageModel(torch.nn.Module):
    """Notes the labels that count."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.counted = []

    def forward(self, input_ids, labels=None, attention_mask=None, **kwargs):
        self.counted += labels[labels != -100].tolist()
        return {"loss": self.weight.sum()}


def document(record, ragged=True):
    """Ids that tell their record. Only odd records have masks, which hide the even ids."""
    index = record["index"]
    ids = np.arange(10 * index + 1, 10 * index + 4 + ragged * (index % 3), dtype=np.uint16)
    return {"input_ids": ids} | ({"label_mask": ids % 2 == 1} if index % 2 else {})


def padding(side, attention=True, shift=False):
    def collate(records):
        rows = [torch.tensor(record["input_ids"].tolist()) for record in records]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
        batch = {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100).roll(-shift, 1)}
        return batch | ({"attention_mask": (ids > 0).long()} if attention else {})

    return collate


def flatten(records):
    return transformers.DataCollatorWithFlattening(separator_id=-100)(
        [{"input_ids": record["input_ids"].tolist()} for record in records]
    )


def language_trainer(source, folder, collator=None, kind=Trainer, **settings):
    args = transformers.TrainingArguments(
        folder, num_train_epochs=1, disable_tqdm=True, report_to="none", use_cpu=True, **settings
    )
    return kind(LanguageModel(), args, collator, source)


def unmasked(source, first=0):
    masks = ((r["input_ids"], r.get("label_mask", r["input_ids"] > 0)) for r in source)
    return sorted(int(token) for ids, mask in masks for token in ids[first:][mask[first:]])


@pytest.mark.parametrize("remove", [True, False])
@pytest.mark.parametrize(
    "collator", [None, padding("right"), padding("left"), padding("left", False), flatten]
)
def test_hugging_face_leaves_masked_tokens_out_of_the_loss(dataset, tmp_path, collator, remove):
    source = dataset[:8].map(lambda record: document(record, ragged=bool(collator)))
    trainer = language_trainer(source, tmp_path, collator, remove_unused_columns=remove)
    trainer.train()
    trainer.evaluate(source)
    assert sorted(trainer.model.counted) == sorted(2 * unmasked(source, collator is flatten))


def test_hugging_face_applies_the_masks_of_a_loader_of_ones_own(dataset, tmp_path):
    class Own(Trainer):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, 8)

    source = dataset[:8].map(lambda record: document(record, ragged=False))
    trainer = language_trainer(source, tmp_path, kind=Own)
    trainer.train()
    assert sorted(trainer.model.counted) == unmasked(source)


def test_hugging_face_refuses_masks_that_it_cannot_apply(dataset, tmp_path):
    trainer = language_trainer(dataset[:8].map(document), tmp_path, padding("right", shift=True))
    with pytest.raises(shardwire.ConfigError, match=r"label_mask.*remove_unused_columns=False"):
        trainer.train()
