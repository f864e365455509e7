import contextlib
import json
import pickle

import numpy as np
import pytest
from olmo_core.data import TokenizerConfig
from olmo_core.data.collator import DataCollator
from olmo_core.data.composable import (
    ComposableDataLoader,
    ConcatAndChunkInstanceSource,
    LongDocStrategy,
    NumpyDocumentSource,
    PackingInstanceSource,
)

import shardwire
from shardwire.olmo import document_source
from support.cluster import Node, endpoints, running

PAD = 1
OPTIONS = ("dtype", "eos_token_id", "bos_token_id")
# The others show bugs of OLMo-core's own source, which shardwire does not share.
SAMPLES = (
    "eos_basic",
    "eos_runs_no_final",
    "bos_eos",
    "bos_equals_eos",
    "multi_file",
    "long_middle",
    "long_last",
    "long_unterminated",
    "uint32_masks",
    "sidecar",
    "public_olmo_core",
)
# The type of the ids, the BOS id, and whether there are masks.
RANDOM = {
    "uint8": ("uint8", None, False),
    "uint16_bos_masks": ("uint16", 2, True),
    "uint32_masks": ("uint32", None, True),
}


def write_random(folder, dtype, bos, masked, seed=0):
    """Returns the arguments of `open`, for three files of about 25 tokens a document."""
    rng = np.random.default_rng(seed)
    dataset = {"paths": [], "dtype": dtype, "eos_token_id": 0, "bos_token_id": bos}
    dataset["vocab_size"] = np.iinfo(dtype).max + 1  # or the widest ids look like pairs
    for part, size in enumerate([701, 5, 1300]):
        ids = rng.integers(3, np.iinfo(dtype).max, size, dtype, endpoint=True)
        ends = rng.integers(0, size - 1, size // 25)
        ids[ends] = 0
        if bos is not None:
            ids[ends[::2] + 1] = bos
        ids.tofile(path := str(folder / f"{part}.npy"))
        dataset["paths"].append(path)
        if masked:
            (rng.random(size) < 0.7).tofile(path := str(folder / f"{part}.mask"))
            dataset.setdefault("label_mask_paths", []).append(path)
    return dataset


@pytest.fixture(scope="module")
def cases(samples):
    return json.loads((samples / "tokens" / "expected.json").read_text())["cases"]


@pytest.fixture(scope="module")
def sample_datasets(samples, cases):
    return {
        name: {key: cases[name][key] for key in OPTIONS}
        | {
            key: [str(samples / "tokens" / path) for path in cases[name][key]]
            for key in ("paths", "label_mask_paths")
            if key in cases[name]
        }
        for name in SAMPLES
    }


@pytest.fixture(scope="module")
def random_datasets(tmp_path_factory):
    return {
        name: write_random(tmp_path_factory.mktemp(name), *kind) for name, kind in RANDOM.items()
    }


@contextlib.contextmanager
def local_and_remote(datasets):
    with shardwire.serve(datasets) as server:
        yield lambda name: [
            shardwire.open(**datasets[name]),
            shardwire.connect(server.endpoint, name, timeout=30),
        ]


@pytest.fixture(scope="module")
def sample_sources(sample_datasets):
    with local_and_remote(sample_datasets) as sources:
        yield sources


@pytest.fixture(scope="module")
def random_sources(random_datasets):
    with local_and_remote(random_datasets) as sources:
        yield sources


def tokenizer(dataset):
    eos, bos = dataset["eos_token_id"], dataset["bos_token_id"]
    return TokenizerConfig(vocab_size=2**32, pad_token_id=PAD, eos_token_id=eos, bos_token_id=bos)


def own_source(dataset, work_dir):
    return NumpyDocumentSource(
        source_paths=dataset["paths"],
        label_mask_paths=dataset.get("label_mask_paths"),
        dtype=getattr(np, dataset["dtype"]),
        tokenizer=tokenizer(dataset),
        work_dir=work_dir,
    )


def listed(instances):
    return [
        {key: (array.dtype, array.tolist()) for key, array in instances[index].items()}
        for index in range(len(instances))
    ]


def chunked(documents, length):
    work_dir = documents[0].common_work_dir
    return listed(
        ConcatAndChunkInstanceSource(*documents, sequence_length=length, work_dir=work_dir)
    )


def packed(documents, length, dataset, strategy="truncate"):
    return listed(
        PackingInstanceSource(
            *documents,
            sequence_length=length,
            tokenizer=tokenizer(dataset),
            long_doc_strategy=LongDocStrategy(strategy),
            work_dir=documents[0].common_work_dir,
        )
    )


def instances_of(documents, length, dataset):
    return {
        "concat_and_chunk": chunked(documents, length),
        "packing_truncate": packed(documents, length, dataset, "truncate"),
        "packing_fragment": packed(documents, length, dataset, "fragment"),
    }


def assert_same_instances(sources, dataset, length, folder):
    expected = instances_of([own_source(dataset, folder / "own")], length, dataset)
    assert all(expected.values())
    for number, source in enumerate(sources):
        with source:  # in a folder of its own, or the second would reuse the first one's packing
            documents = document_source(source, folder / str(number))
            assert instances_of([documents], length, dataset) == expected


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_give_the_instances_of_olmo_cores_own_source(
    sample_datasets, sample_sources, name, tmp_path
):
    length = 2048 if name == "public_olmo_core" else 4
    assert_same_instances(sample_sources(name), sample_datasets[name], length, tmp_path)


@pytest.mark.parametrize("name", ["eos_basic", "multi_file"])
def test_samples_give_the_recorded_instances(cases, sample_sources, name, tmp_path):
    case, (_, remote) = cases[name], sample_sources(name)
    found = instances_of([document_source(remote, tmp_path)], case["sequence_length"], case)
    assert [each["input_ids"][1] for each in found.pop("concat_and_chunk")] == (
        case["concat_and_chunk"]
    )
    for kind, instances in found.items():
        assert [{key: each[key][1] for key in each} for each in instances] == case[kind]


@pytest.mark.parametrize("name", RANDOM)
def test_random_files_give_the_instances_of_olmo_cores_own_source(
    random_datasets, random_sources, name, tmp_path
):
    assert_same_instances(random_sources(name), random_datasets[name], 32, tmp_path)


def test_files_spread_over_two_servers_give_the_same_instances(random_datasets, tmp_path):
    dataset, config = random_datasets["uint16_bos_masks"], tmp_path / "serve.toml"
    lines = [f"{key} = {json.dumps(value)}" for key, value in dataset.items()]
    config.write_text("\n".join(["[datasets.text]", *lines]))
    with running(*(Node("--config", config, "--part", f"{i}/2") for i in range(2))) as nodes:
        source = shardwire.connect(endpoints(nodes), timeout=30)
        assert_same_instances([source], dataset, 32, tmp_path)


def test_split_sources_give_the_instances_of_olmo_cores_own_split(
    random_datasets, random_sources, tmp_path
):
    dataset, (_, remote) = random_datasets["uint32_masks"], random_sources("uint32_masks")
    ours = [document_source(part, tmp_path) for part in remote.split_by_source(1)]
    theirs = own_source(dataset, tmp_path).split_by_source(1)
    assert instances_of(ours, 32, dataset) == instances_of(theirs, 32, dataset)


def test_documents_are_sampled_as_from_olmo_cores_own_source(
    random_datasets, random_sources, tmp_path
):
    dataset, (_, remote) = random_datasets["uint32_masks"], random_sources("uint32_masks")
    ours, theirs = (
        chunked([documents.sample_by_docs(max_tokens=3000, seed=1)], 64)
        for documents in (document_source(remote, tmp_path), own_source(dataset, tmp_path))
    )
    assert ours == theirs != []


def test_olmo_cores_loader_gives_the_same_batches_from_its_workers(
    random_datasets, random_sources, tmp_path
):
    dataset, (_, remote) = random_datasets["uint32_masks"], random_sources("uint32_masks")

    def batches(documents):
        loader = ComposableDataLoader(
            ConcatAndChunkInstanceSource(documents, sequence_length=32, work_dir=tmp_path),
            collator=DataCollator(pad_token_id=PAD),
            tokenizer=tokenizer(dataset),
            work_dir=tmp_path,
            global_batch_size=8 * 32,
            seed=0,
            num_workers=1,
            num_threads=2,
        )
        loader.reshuffle(epoch=1)
        return [[batch[key].tolist() for key in ("input_ids", "label_mask")] for batch in loader]

    assert (
        batches(document_source(remote, tmp_path)) == batches(own_source(dataset, tmp_path)) != []
    )


def test_truncated_documents_are_packed_without_their_tails(sample_datasets, tmp_path):
    dataset = sample_datasets["long_middle"]
    source = shardwire.open(**dataset, max_document_length=3)
    (instance,) = packed([document_source(source, tmp_path)], 8, dataset)
    assert instance["input_ids"][1] == [6, 7, 8, 13, 14, 0, 5, 0]


def test_packing_is_not_reused_for_other_data_under_the_same_names(tmp_path):
    results = []
    for seed in (0, 1):
        dataset = write_random(tmp_path, "uint16", None, False, seed)
        with shardwire.open(**dataset) as source:
            results.append(packed([document_source(source, tmp_path / "work")], 32, dataset))
    assert results[0] != results[1] == packed([own_source(dataset, tmp_path / "own")], 32, dataset)


def test_fingerprint_is_the_same_here_from_a_server_and_after_pickling(random_sources, tmp_path):
    local, remote = (document_source(source, tmp_path) for source in random_sources("uint8"))
    assert local.fingerprint == remote.fingerprint == pickle.loads(pickle.dumps(remote)).fingerprint


def test_label_is_the_datasets_name_unless_given(random_sources, tmp_path):
    _, remote = random_sources("uint8")
    assert document_source(remote, tmp_path).label == "uint8"
    assert document_source(remote, tmp_path, label="web").label == "web"


def test_source_without_token_ranges_is_refused(random_sources, train_paths, tmp_path):
    tokens, _ = random_sources("uint8")
    for source in (shardwire.open(train_paths), tokens.windows(8), tokens.map(dict), "a.npy"):
        with pytest.raises(shardwire.ConfigError, match="takes the documents of token files"):
            document_source(source, tmp_path)
