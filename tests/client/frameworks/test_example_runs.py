"""Kills each example on one rank, and finishes it on two."""

import io
import os
import re
import runpy
import shlex
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import shardwire
from client.frameworks.loopback_torchrun import run_ranks
from support import stores
from support.commands import run
from support.part_files import tar_of
from support.record_files import json_lines

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples"
WATCHER = Path(__file__).with_name("watched_example.py")
DATA_CODE = re.compile(r"# --- data\n(.*?) *# --- end of data\n", re.DOTALL)
SAVED, KILLED = 2, 4  # steps: the third is trained on and lost

pytestmark = pytest.mark.timeout(600)


def tokenize_commands():
    return re.findall(r"^shardwire (tokenize .*)", (EXAMPLES / "README.md").read_text(), re.M)


def from_hub(model, *patterns):
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(model, allow_patterns=patterns)
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {model}: {error}")


def interrupted(folder, example, *arguments):
    """Returns all that the surviving weights were trained on, in order, and the last output."""
    before, after = folder / "before", folder / "after"
    before.mkdir(), after.mkdir()
    command = EXAMPLES / example, *arguments, f"--save-every={SAVED}"
    _, output = run_ranks(1, WATCHER, before, KILLED, *command)
    assert "SIGKILL" in output and (before / f"{KILLED:05}-0.pt").exists(), output
    status, output = run_ranks(2, WATCHER, after, 0, *command, "--save-every=1000")
    assert status == 0, output
    kept = [*sorted(before.iterdir())[:SAVED], *sorted(after.iterdir())]
    return joined(map(torch.load, kept)), output


def names_in(example):
    return runpy.run_path(str(EXAMPLES / example))


def joined(tensors):
    return torch.cat([torch.as_tensor(tensor).flatten() for tensor in tensors])


@pytest.mark.parametrize("example", ["pretrain.py", "finetune.py", "images.py"])
def test_an_example_has_under_30_lines_of_data_code(example):
    text = (EXAMPLES / example).read_text()
    lines = "".join(DATA_CODE.findall(text)).splitlines()
    lines += tokenize_commands() if example == "pretrain.py" else []
    assert 0 < len(lines) < 30
    assert not re.search(r"shardwire\.\w+\(|DataLoader\(|\bTrainer\(", DATA_CODE.sub("", text))


def test_the_guide_shows_the_pretraining_examples_data_code():
    [code] = DATA_CODE.findall((EXAMPLES / "pretrain.py").read_text())
    guide = (ROOT / "docs/training.md").read_text()
    assert textwrap.dedent(code) in guide
    assert all(command in guide for command in tokenize_commands())


def test_pretraining_from_raw_text(tmp_path):
    from_hub("openai-community/gpt2", "tokenizer.json")
    corpora = {
        "web": [f"Page {n} says that" + " it rains" * (n % 9) for n in range(200)],
        "code": [f"x = {n}\n" + "x += 1\n" * (n % 5) for n in range(200)],
    }
    for (name, texts), command in zip(corpora.items(), tokenize_commands(), strict=True):
        (tmp_path / f"{name}.jsonl").write_bytes(json_lines({"text": text} for text in texts))
        result = run(*shlex.split(command), cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    tokens = tmp_path / "tokens"
    assert shardwire.open(tokens / "code")[0]["input_ids"].tolist() == [87, 796, 657, 198, 50256]

    flags = f"--checkpoint={tmp_path / 'run.pt'}", "--length=32", "--packs=32"
    trained, output = interrupted(tmp_path, "pretrain.py", tokens, *flags)

    loader, _ = names_in("pretrain.py")["make_loaders"](tokens, 32, 32, 8)
    assert len(trained) == 32 * 32
    assert trained.equal(joined(batch["input_ids"] for batch in loader))
    loss, count = re.search(r"validation loss (\S+) on (\d+) tokens", output).groups()
    assert float(loss) < np.log(50257) - 0.5
    held_out = [shardwire.open(tokens / name).split([0.98, 0.02])[1] for name in corpora]
    assert int(count) == sum(len(each["input_ids"]) - 1 for each in shardwire.concat(held_out))


def test_fine_tuning_on_chats(tmp_path):
    import transformers

    whole = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", "*.json", "model.safetensors")
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(whole), tmp_path / "model"
    tokenizer.save_pretrained(model)
    # One of its 30 layers, which keeps the steps and the checkpoints quick.
    cut = transformers.AutoModelForCausalLM.from_pretrained(whole, num_hidden_layers=1)
    cut.save_pretrained(model)

    def chat(n):
        turns = [("user", f"Count {n}"), ("assistant", f"{n}!")] * (1 + n % 2)
        return {"messages": [{"role": r, "content": c} for r, c in [("system", "Hi"), *turns]]}

    (chats := tmp_path / "chats.jsonl").write_bytes(json_lines(map(chat, range(10))))
    flags = f"--output={tmp_path / 'run'}", f"--model={model}", "--length=64", "--epochs=2"
    trained, _ = interrupted(tmp_path, "finetune.py", chats, *flags)

    example = names_in("finetune.py")
    packs = example["make_packs"](chats, tokenizer, 64)
    assert len(packs) < 10
    plans = [shardwire.Plan(packs, 1, seed=0, epochs=2, rank=n, world_size=2) for n in range(2)]
    planned = np.ravel(list(zip(*plans, strict=True)))
    assert trained.equal(joined(pack["input_ids"].tolist() for pack in packs.get_batch(planned)))
    learned = "".join(tokenizer.decode(pack["input_ids"][pack["label_mask"]]) for pack in packs)
    answers = [f"{n}!<|im_end|>" for n in range(10) for _ in range(1 + n % 2)]
    assert sorted(learned.split()) == answers


def test_images_in_a_store(tmp_path, monkeypatch):
    def tar(numbers):
        members = []
        for n in numbers:  # dark or bright, by class
            pixels = np.random.default_rng(n).integers(100, size=(40, 48, 3)) + 155 * (n % 2)
            Image.fromarray(pixels.astype(np.uint8)).save(image := io.BytesIO(), "JPEG")
            members += [(f"{n}.jpg", image.getvalue()), (f"{n}.cls", b"%d" % (n % 2))]
        return tar_of(members)

    tars = {f"train-{n}.tar": tar(range(32 * n, 32 * n + 32)) for n in range(3)}
    with stores.moto() as store:
        for name, value in stores.environment(store.endpoint).items():
            monkeypatch.setenv(name, value)
        folder = "s3://" + store.bucket(tars | {"test-0.tar": tar(range(100, 133))})
        flags = f"--checkpoint={tmp_path / 'run.pt'}", "--global-batch-size=16", "--workers=1"
        trained, output = interrupted(tmp_path, "images.py", folder, *flags)

        loader, _ = names_in("images.py")["make_loaders"](folder, 32, 0)
        with loader:
            assert trained.equal(joined(images for _ in range(3) for images, _ in loader))
        assert len(trained) == 3 * 96 * 3 * 32 * 32
        assert "(33 of 33)" in output  # which two ranks cannot share equally
