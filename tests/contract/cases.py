"""The contract. A test module inherits it, and supplies the fixture `site`."""

import json
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import shardwire
from contract import registry
from contract.site import CUTS, OTHER, WAYS, written
from shardwire import Blocks, ConfigError, CorruptDataError, DatasetChangedError, Plan
from shardwire.inspection import sample
from shardwire.inspection.preview import preview
from shardwire.inspection.report import report_on
from support.programs import run_python

every_way = pytest.mark.parametrize("way", WAYS)


def read_all(source, plain):
    return [plain(record) for record in source]


def identity(source):
    return source.fingerprint, source.content_hash


def assert_old_or_named(source, dataset):
    """Returns how many records were read before the change was noticed, if it was."""
    arrived = []
    try:
        for index in range(len(dataset.records)):
            arrived.append(source[index])
    except DatasetChangedError as error:
        assert dataset.name in str(error) or any(path.name in str(error) for path in dataset.files)
    else:
        assert len(arrived) == len(source)
    assert dataset.plain(arrived) == dataset.records[: len(arrived)]
    return len(arrived)


@pytest.mark.parametrize("variant", registry.variants())
class Contract:
    @pytest.fixture(scope="class")
    @staticmethod
    def elsewhere(site):
        """A process that has inherited nothing but the environment."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield pool

    @every_way
    def test_locate_names_the_file_and_the_record_in_it(self, site, variant, way):
        dataset = site.dataset(variant, "whole")
        whole_files = len(dataset.files) == len(dataset.records)
        with site.source(dataset, way) as source:
            for index, place in {0: (0, 0), 19: (0, 19), 20: (1, 0), 25: (2, 4)}.items():
                file, record = (index, 0) if whole_files else place
                [origin] = source.locate(index)
                path = f"{site.store.root}/{dataset.name}/"
                path += str(dataset.files[file].relative_to(dataset.folder))
                assert origin.file == path if way == "opened" else path.endswith(origin.file)
                assert (origin.dataset, origin.record, origin.span) == (source.name, record, None)

    @every_way
    def test_records_are_those_that_were_written(self, site, variant, way):
        dataset = site.dataset(variant, "whole")
        records, indices = dataset.records, [39, 0, 20, 0, 21, 19, 39]
        with site.source(dataset, way) as source:
            assert len(source) == len(records)
            assert dataset.plain(source) == records
            assert dataset.plain([source[7], source[-1]]) == [records[7], records[-1]]
            assert dataset.plain(source.get_batch(indices)) == [records[at] for at in indices]
            assert dataset.plain(source[30:10:-3]) == records[30:10:-3]
            assert source.get_batch([]) == []
            with pytest.raises(IndexError):
                source[len(records)]
            assert bool(source.stats()["direct_fetches"]) == (way == "lane")
            assert source.stats()["retries"] == 0

    @every_way
    def test_a_shuffled_run_resumes_from_a_copy_on_disk(self, site, variant, way):
        dataset = site.dataset(variant, "whole")
        with dataset.on_disk() as copy, site.source(dataset, way) as source:
            assert source.fingerprint == copy.fingerprint or dataset.format.needs_listing
            begun_on = copy if source.fingerprint == copy.fingerprint else source
            plan = Plan(begun_on, 6, seed=1, epochs=2)
            expected = [[dataset.records[at] for at in batch] for batch in plan]
            rest = source.stream(Plan(source, 6, seed=1, epochs=2, state=plan.state(3)))
            assert [dataset.plain(batch) for batch in rest] == expected[3:]

    @pytest.mark.parametrize("way", ["opened", "grpc"])
    def test_its_blocks_are_those_of_a_copy_on_disk_and_can_be_hinted(self, site, variant, way):
        dataset = site.dataset(variant, "whole")
        with dataset.on_disk() as copy, site.source(dataset, way) as source:
            plan, local = (Plan(each, 1, shuffle=Blocks(1)) for each in (source, copy))
            assert [*plan] == [*local]
            assert source._view.hint(np.array([0, 7]), np.array([7, len(source)]))
            read = [dataset.plain(batch)[0] for batch in source.stream(plan)]
            assert read == [dataset.records[at] for [at] in plan]

    @pytest.mark.parametrize("way", ["opened", "grpc"])
    def test_it_can_be_inspected(self, site, variant, way, monkeypatch):
        monkeypatch.setattr(sample, "MOST_RECORDS", 5)
        monkeypatch.setattr(sample, "MOST_SECONDS", 600)
        dataset = site.dataset(variant, "whole")
        with site.source(dataset, way) as source:
            report = report_on(source._view, examples=5)
            shown = source.get_batch([each.index for each in report.examples])
            assert (report.format, report.records) == (variant.partition("-")[0], len(source))
            assert report.files == len(dataset.files)
            assert [each.preview for each in report.examples] == list(map(preview, shown))
            [lengths] = report.lengths.values()
            assert sum(each.records for each in lengths.histogram) == len(shown) == 5
            keys = {key for record in shown if isinstance(record, dict) for key in record}
            assert {each.name for each in report.columns} == keys
            assert source.fingerprint in source._repr_html_()

    def test_served_and_opened_data_are_known_to_be_the_same(self, site, variant):
        dataset = site.dataset(variant, "whole")
        with site.source(dataset, "opened") as opened, site.source(dataset, "grpc") as served:
            assert (type(served), identity(served)) == (type(opened), identity(opened))
            assert served.shard_map == opened.shard_map

    @every_way
    def test_a_pickled_source_holds_no_records_and_reads_anywhere(
        self, site, variant, way, elsewhere
    ):
        dataset = site.dataset(variant, "whole")
        with site.source(dataset, way) as source:
            unused = len(pickle.dumps(source))
            assert dataset.plain(source) == dataset.records
            assert len(pickle.dumps(source)) == unused
            reading = elsewhere.submit(read_all, source, dataset.format.plain)
            assert reading.result(120) == dataset.records

    @every_way
    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    def test_a_child_forked_in_the_middle_of_a_stream_reads_everything(self, site, variant, way):
        def read():
            assert dataset.plain(source) == dataset.records

        dataset = site.dataset(variant, "whole")
        child = multiprocessing.get_context("fork").Process(target=read)
        with site.source(dataset, way) as source:
            batches = source.stream(Plan(source, 4, shuffle=False), max_bytes=1)
            arrived = next(batches)
            child.start()
            arrived += [record for batch in batches for record in batch]
        child.join(60)
        child.kill()
        assert (child.exitcode, dataset.plain(arrived)) == (0, dataset.records)

    @every_way
    def test_empty_shards_hold_no_records(self, site, variant, way):
        dataset = site.dataset(variant, "gaps")
        with site.source(dataset, way) as source:
            assert dataset.plain(source) == dataset.records
            assert dataset.plain(source.get_batch(range(8, -1, -1))) == dataset.records[::-1]

    @pytest.mark.parametrize("way", ["opened", "grpc"])
    def test_a_dataset_without_records_is_empty_or_refused(self, site, variant, way):
        dataset = site.dataset(variant, "empty")
        if not dataset.format.may_be_empty:
            with pytest.raises(ConfigError, match=dataset.name):
                site.source(dataset, way)
            return
        with site.source(dataset, way) as source:
            assert (len(source), list(source), source.get_batch([])) == (0, [], [])
            with pytest.raises(IndexError):
                source[0]

    def test_a_path_with_nothing_there_is_named(self, site, variant):
        dataset = site.dataset(variant, "whole")
        missing = f"{site.store.root}/nowhere/{dataset.files[0].name}"
        with pytest.raises(ConfigError, match="nowhere"):
            shardwire.open(**site.arguments(dataset) | {"paths": missing})

    @pytest.mark.parametrize("way", ["opened", "grpc"])
    @pytest.mark.parametrize("cut", CUTS)
    def test_a_cut_file_is_named_or_is_other_data(self, site, variant, way, cut):
        dataset = site.dataset(variant, cut)
        if dataset.format.shows_cuts:
            with pytest.raises(CorruptDataError, match=dataset.files[-1].name):
                list(site.source(dataset, way))
            return
        whole = site.dataset(variant, "whole")
        with site.source(dataset, way) as source, site.source(whole, way) as uncut:
            assert source.fingerprint != uncut.fingerprint

    @every_way
    def test_a_changed_file_never_gives_its_new_records(self, site, variant, way, tmp_path):
        dataset = site.dataset(variant, f"changing-{way}")
        with site.source(dataset, way) as source:
            other = self.change(site, dataset, tmp_path)
            assert assert_old_or_named(source, dataset) >= 21  # the other files are still read
            with site.source(dataset, "opened") as reopened:
                assert dataset.plain(reopened) == other.records
                assert identity(reopened) != identity(source)

    def test_a_source_pickled_before_a_change_never_gives_the_new_records(
        self, site, variant, tmp_path
    ):
        dataset = site.dataset(variant, "changing-pickled")
        with site.source(dataset, "opened") as source:
            pickled = pickle.dumps(source)
        self.change(site, dataset, tmp_path)
        with pickle.loads(pickled) as copy:
            assert_old_or_named(copy, dataset)

    @staticmethod
    def change(site, dataset, folder):
        """Overwrites the last shard with as many other records."""
        other = written(dataset.name, dataset.format, folder / "other", OTHER)
        site.store.write(dict(other.contents().items() - dataset.contents().items()))
        return other


class ContractOfPrograms:
    """Cases that need a program of their own, which therefore meets every format at once."""

    def test_a_thread_opens_and_reads_after_the_main_thread_has_returned(self, site, tmp_path):
        code = """
import json, sys, threading, shardwire

def read():
    threading.main_thread().join()
    for arguments in json.loads(sys.argv[1]):
        with shardwire.open(**arguments, cache_dir=sys.argv[2]) as source:
            print(sum(map(len, source.stream(shardwire.Plan(source, 8, shuffle="blocks")))))

threading.Thread(target=read).start()
"""
        whole = [dataset for name, dataset in site.datasets.items() if name.endswith("-whole")]
        counts = run_python(code, json.dumps([*map(site.arguments, whole)]), str(tmp_path))
        assert counts.split() == [str(len(dataset.records)) for dataset in whole]
