"""Files that the real BagZ writer wrote, against what the real reader made of them."""

import hashlib
import json

import pytest

import shardwire
from shardwire import ConfigError, CorruptDataError

INTACT = [
    "basic_bag",
    "basic_bagz",
    "raw_frames",
    "zero_records",
    "all_empty",
    "concatenated",
    "at_star",
    "comma_list",
    "interleaved",
    "separate_limits",
    "dictionary",
    "no_content_size",
    "public",
]
# The real reader fails on these or misreads them. They equal these cases, end to end.
BETTER = {
    "comma_mixed_bagz_last": ["basic_bag", "basic_bagz"],
    "comma_mixed_bag_last": ["basic_bagz", "basic_bag"],
    "plain_glob": ["concatenated"],
}
REFUSED = {
    "missing_shard": (ConfigError, r"do not exist: \S*cat-00000-of-00004\.bagz"),
    "interleaved_bad": (ConfigError, r"cat-00001-of-00003\.bagz has 0 records after shards of 3"),
    "separate_not_asked": (CorruptDataError, r"sep\.bagz .* limits=separate"),
    "cut_3_bytes": (CorruptDataError, r"cut3\.bagz .* cut short"),
    "cut_16_bytes": (CorruptDataError, r"cut16\.bag .* cut short"),
    "cut_8_bytes": (CorruptDataError, r"cut8\.bag .* cut short"),
}
UNREADABLE = "dictionary_missing"
OUR_NAMES = {"sharding_layout": "layout", "limits_placement": "limits"}


@pytest.fixture(scope="module")
def cases(samples):
    return json.loads((samples / "bagz" / "expected.json").read_text())["cases"]


@pytest.fixture(scope="module")
def datasets(samples, cases):
    folder, found = samples / "bagz", {}
    for name, case in cases.items():
        options = {OUR_NAMES.get(key, key): value for key, value in case["options"].items()}
        if "dictionary" in options:
            options["dictionary"] = folder / options["dictionary"]
        paths = ",".join(str(folder / item) for item in case["spec"].split(","))
        found[name] = {"paths": paths, **options}
    return found


@pytest.fixture(scope="module", params=["local", "remote"])
def open_case(request, datasets):
    if request.param == "local":
        yield lambda name: shardwire.open(**datasets[name])
        return
    served = {name: value for name, value in datasets.items() if name not in REFUSED}
    with shardwire.serve(served) as server:
        yield lambda name: shardwire.connect(server.endpoint, name, timeout=30)


def digests(records):
    return [hashlib.sha256(record).hexdigest() for record in records]


def test_no_sample_is_left_out(cases):
    assert set(cases) == {*INTACT, *BETTER, *REFUSED, UNREADABLE}


@pytest.mark.parametrize("name", [*INTACT, *BETTER])
def test_an_intact_sample_gives_the_real_readers_records(open_case, cases, name):
    parts = BETTER.get(name, [name])
    expected = [record["sha256"] for part in parts for record in cases[part]["records"]]
    with open_case(name) as source:
        assert digests(source) == expected
        assert digests(source[index] for index in range(len(source))) == expected
        assert digests(source.get_batch(range(len(source))[::-1])) == expected[::-1]


@pytest.mark.parametrize("name", REFUSED)
def test_a_damaged_sample_is_refused_by_name(datasets, name):
    kind, pattern = REFUSED[name]
    with pytest.raises(kind, match=pattern):
        shardwire.open(**datasets[name])


def test_a_record_without_its_dictionary_names_the_option(open_case):
    with open_case(UNREADABLE) as source:
        for index in range(4):
            pattern = f"Record {index} of dict.bagz .* `dictionary`"
            with pytest.raises(CorruptDataError, match=pattern):
                source[index]
