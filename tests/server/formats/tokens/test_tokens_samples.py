"""What the real OLMo-core gave for the sample files, locally and from a cluster."""

import hashlib
import json
import shutil

import numpy as np
import pytest

import shardwire
from shardwire import ConfigError, CorruptDataError
from support.cluster import Node, endpoints, running

PLAIN = [
    "bos_eos",
    "bos_equals_eos",
    "eos_basic",
    "eos_runs_no_final",
    "long_last",
    "long_middle",
    "long_unterminated",
    "multi_file",
    "public_olmo_core",
    "sidecar",
    "uint32_masks",
]
LONG = ["long_last", "long_middle", "long_unterminated"]
# Where the reference leaves a tail whole, or fails, these are the right offsets.
SHORTENED = {
    ("long_last", "truncate"): [[0, 2], [2, 5]],
    ("long_middle", "truncate"): [[0, 2], [2, 5], [10, 13]],
    ("long_unterminated", "truncate"): [[0, 2], [2, 5]],
    ("long_unterminated", "fragment"): [[0, 2], [2, 5], [5, 8], [8, 9]],
}
TINY = {"format": "tokens", "dtype": "uint16", "eos_token_id": 0}


@pytest.fixture(scope="module")
def folder(samples):
    return samples / "tokens"


@pytest.fixture(scope="module")
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture(scope="module")
def specs(folder, expected):
    specs = {}
    for name, case in expected["cases"].items():
        specs[name] = {key: case[key] for key in ("dtype", "eos_token_id", "bos_token_id")}
        for key in case.keys() & {"paths", "label_mask_paths"}:
            specs[name][key] = [str(folder / path) for path in case[key]]
    for name in LONG:
        for strategy in ("truncate", "fragment"):
            limit = {"max_document_length": 3, "long_doc_strategy": strategy}
            specs[f"{name}_{strategy}"] = specs[name] | limit
    specs["listed"] = specs["sidecar"] | {"sidecar": True}
    specs["permuted_masks"] = specs["uint32_masks"] | {"source_permutation_seed": 1}
    specs["mix"] = TINY | {
        "paths": str(folder / "paths/mix.txt"),
        "mix_base_dir": str(folder / "paths"),
        "tokenizer": "acme/tok",
    }
    return specs


@pytest.fixture(scope="module")
def cluster(specs, tmp_path_factory):
    """Three servers, so that most cases leave some of them without a shard."""
    config = tmp_path_factory.mktemp("tokens") / "datasets.toml"
    lines = []
    for name in specs.keys() - {"ragged_size"}:
        lines.append(f"[datasets.{name}]")
        lines += [f"{key} = {json.dumps(v)}" for key, v in specs[name].items() if v is not None]
    config.write_text("\n".join(lines))
    with running(*(Node("--config", config, "--part", f"{at}/3") for at in range(3))) as nodes:
        yield endpoints(nodes)


@pytest.fixture(params=["local", "cluster"])
def source_of(request, specs):
    if request.param == "local":
        return lambda name: shardwire.open(**specs[name])
    servers = request.getfixturevalue("cluster")
    return lambda name: shardwire.connect(servers, name, timeout=30)


def ids(records):
    return [record["input_ids"].tolist() for record in records]


def offsets(source):
    return [list(pair) for pair in source.get_document_offsets()]


def contents(folder, paths):
    return [np.fromfile(folder / path, np.uint16).tolist() for path in paths]


@pytest.mark.parametrize("name", PLAIN)
def test_documents_are_those_of_olmo_core(source_of, expected, name):
    source, case = source_of(name), expected["cases"][name]
    assert source.num_tokens == case["num_tokens"]
    assert [part.num_tokens for part in source.split_by_source()] == case["source_sizes"]
    assert offsets(source) == case["document_offsets"]
    assert {record["input_ids"].dtype for record in source} == {np.dtype(case["dtype"])}
    if "documents" in case:
        assert ids(source) == case["documents"]
    else:
        hashes = [hashlib.sha256(record["input_ids"]).hexdigest() for record in source]
        assert hashes == case["documents_sha256"]


@pytest.mark.parametrize(
    "name", ["empty_file", "eos_basic", "multi_file", "public_olmo_core", "uint32_masks"]
)
def test_ranges_are_those_of_olmo_core(source_of, expected, name):
    source = source_of(name)
    for asked in map(dict, expected["cases"][name]["ranges"]):
        start, end = asked.pop("start"), asked.pop("end")
        if "error" in asked:
            with pytest.raises(
                {"ValueError": ValueError, "IndexError": IndexError}[asked["error"]]
            ):
                source.get_token_range(start, end)
        else:
            found = source.get_token_range(start, end)
            assert {key: array.tolist() for key, array in found.items()} == asked


@pytest.mark.parametrize("name", ["eos_basic", "multi_file"])
def test_windows_are_the_instances_of_concat_and_chunk(source_of, expected, name):
    case = expected["cases"][name]
    assert ids(source_of(name).windows(case["sequence_length"])) == case["concat_and_chunk"]


@pytest.mark.parametrize("strategy", ["truncate", "fragment"])
@pytest.mark.parametrize("name", LONG)
def test_every_long_document_is_shortened(source_of, expected, name, strategy):
    case, source = expected["cases"][name], source_of(f"{name}_{strategy}")
    right = SHORTENED.get((name, strategy), case[strategy]["document_offsets"])
    tokens = [token for document in case["documents"] for token in document]
    for each in (source, *source.split_by_source()):
        assert offsets(each) == right
        assert ids(each) == [tokens[start:end] for start, end in right]
        assert each.get_token_range(0, each.num_tokens)["input_ids"].tolist() == tokens
        assert ids(each.windows(len(tokens))) == [tokens]


def test_an_empty_file_has_no_documents(source_of):
    source = source_of("empty_file")
    assert ids(source) == [[5, 0], [6, 7, 0]]
    assert offsets(source) == [[0, 2], [2, 5]]
    assert ids(source.windows(3)) == [[5, 0, 6]]
    empty = source.split_by_source()[1]
    assert (list(empty), offsets(empty), list(empty.windows(1))) == ([], [], [])


def test_the_header_of_np_save_is_not_served(source_of):
    assert ids(source_of("np_save_header")) == [[5, 6, 50279], [7, 50279]]


def test_a_sidecar_is_used_when_asked_for(source_of, expected):
    [listed] = expected["cases"]["sidecar"]["sidecar_offsets_per_file"]
    assert offsets(source_of("listed")) == listed


def test_masks_stay_with_their_permuted_files(source_of):
    source = source_of("permuted_masks")
    assert ids(source) == [[99999, 100257], [70000, 65536, 100257], [3, 100257]]
    masks = [record["label_mask"].tolist() for record in source]
    assert masks == [[True, False], [False, True, True], [False, True]]


def test_a_mix_keeps_its_order_repeats_and_labels(source_of, folder, expected):
    files = contents(folder, expected["path_rules"]["mixes"]["paths/mix.txt"]["paths"])
    source = source_of("mix")
    assert ids(source) == files
    by_label = source.split_by_label()
    assert [(label, ids(part)) for label, part in by_label.items()] == [
        ("web", [files[0], files[2]]),
        ("code", [files[1]]),
    ]
    assert list(source.split_by_source(2)[1].split_by_label()) == ["web"]


def test_a_cluster_has_the_fingerprints_of_its_files(cluster, specs):
    for name in specs.keys() - {"ragged_size"}:
        local = shardwire.open(**specs[name])
        assert shardwire.connect(cluster, name).fingerprint == local.fingerprint


def test_a_size_that_does_not_fit_the_type_is_named(specs):
    with pytest.raises(CorruptDataError, match=r"a\.npy is 9 bytes.*uint16"):
        shardwire.open(**specs["ragged_size"])


def test_a_mix_line_without_the_placeholder_is_named(specs, folder):
    with pytest.raises(ValueError, match=r"Line 1 .* \{TOKENIZER\}"):
        shardwire.open(**specs["mix"] | {"paths": folder / "paths/mix_no_placeholder.txt"})


def test_globs_match_as_in_olmo_core(folder, expected):
    globs = expected["path_rules"]["globs"]
    globs = globs | {
        "paths/*/sub/*.npy": ["paths/d/sub/part-0.npy"],  # the reference finds nothing
        "paths/d/*": globs["paths/d/*.npy"],  # and takes a folder for a file
    }
    for pattern, paths in globs.items():
        if "error" in paths:
            with pytest.raises(ConfigError, match="No file matches"):
                shardwire.open(folder / pattern, **TINY)
        else:
            assert ids(shardwire.open(folder / pattern, **TINY)) == contents(folder, paths)


def test_a_seed_permutes_files_as_in_olmo_core(folder, expected):
    rules = expected["path_rules"]
    paths = [folder / path for path in rules["explicit_paths"]]
    for seed, order in rules["permutation_of_explicit_paths"].items():
        source = shardwire.open(paths, source_permutation_seed=seed, **TINY)
        assert ids(source) == contents(folder, order)


def test_a_seed_permutes_all_that_a_glob_matches(folder, expected):
    paths = [folder / path for path in expected["path_rules"]["globs"]["paths/d/*.npy"]]
    globbed = shardwire.open(folder / "paths/d/*.npy", source_permutation_seed=0, **TINY)
    assert ids(globbed) == ids(shardwire.open(paths, source_permutation_seed=0, **TINY))
    assert ids(globbed) != contents(folder, paths)


def test_a_group_is_the_source_of_just_its_files(folder, expected):
    rules = expected["path_rules"]
    source = shardwire.open([folder / path for path in rules["explicit_paths"]], **TINY)
    for part, paths in zip(source.split_by_source(3), rules["groups_of_3"], strict=True):
        assert ids(part) == contents(folder, paths)
        assert part.fingerprint == shardwire.open([folder / p for p in paths], **TINY).fingerprint


def test_a_fingerprint_does_not_depend_on_the_folder(folder, specs, tmp_path):
    shutil.copytree(folder / "uint32_masks", tmp_path / "copy")
    moved = {"paths": tmp_path / "copy", "label_mask_paths": tmp_path / "copy/*.mask.npy"}
    original = shardwire.open(**specs["uint32_masks"])
    assert shardwire.open(**specs["uint32_masks"] | moved).fingerprint == original.fingerprint
