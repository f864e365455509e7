import contextlib
import functools
import gc
import itertools
import os
import pickle
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import shardwire
from shardwire_core.threads import in_thread
from support import ray_cluster, waiting
from support.apart import BEYOND
from support.ray_cluster import PATIENCE
from support.shards import write_shards

apart = ray_cluster.apart()
process = apart.fixture()
pytestmark = ray_cluster.TIMEOUT

RECORDS = [b"%d" % index for index in range(200)]
WORKERS = ["127.0.0.2", "127.0.0.3"]
TOKEN = "a-token-that-no-log-may-show"
eventually = functools.partial(waiting.eventually, seconds=PATIENCE)


@functools.cache
def cluster():
    """The trainer's node, which has no room for actors, and two with room for four each."""
    workers = ({"node_ip_address": address, "num_cpus": 4} for address in WORKERS)
    return ray_cluster.start({"num_cpus": 0}, *workers)


def new_pool(workers, **arguments):
    cluster()
    pool = shardwire.ray.pool(workers, **arguments)
    eventually(lambda: pool.running == workers)
    return pool


@functools.cache
def shared_pool():
    return new_pool(2)


@functools.cache
def served():
    server = shardwire.serve({"train": write_shards(Path("train@2.bag").absolute(), RECORDS)})
    return server, shardwire.connect(server.endpoint, timeout=PATIENCE)


def numbers():
    return served()[1].map(int)


def in_order(size=10):
    return shardwire.Plan(len(RECORDS), size, shuffle=False)


def indices_of(plan):
    return [batch.tolist() for batch in plan]


def living_actors():
    import ray

    return sum(actor["State"] != "DEAD" for actor in ray._private.state.actors().values())


def output_of(*arguments):
    """Runs Python as another program on the cluster. Ray may log what it likes."""
    env = os.environ | {"RAY_ADDRESS": cluster().address}
    result = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    return result.stdout


def noisy(number):
    import torch

    return np.array([number, random.random(), np.random.random(), torch.rand(()).item()])


def jitter(record, rng):
    return {"values": record, "jitter": rng.random()}


@apart
def test_wrong_arguments_are_refused_before_ray_is_started():
    import ray

    for wrong, words in [
        ({"workers": 0}, "workers must be"),
        ({"workers": 1, "resources": "CPU"}, "amounts by name"),
        ({"workers": 1, "resources": {"CPU": -1}}, "cannot reserve"),
        ({"workers": 1, "placement_timeout": -1}, "placement_timeout must be"),
    ]:
        running = ray.is_initialized()
        with pytest.raises(shardwire.ConfigError, match=words):
            shardwire.ray.pool(**wrong)
        assert ray.is_initialized() == running


@apart
def test_actors_that_have_no_room_are_an_error_that_leaves_nothing():
    cluster()
    before = living_actors()
    with pytest.raises(shardwire.UnavailableError, match=r"Each needs .*'GPU': 1.*add nodes"):
        shardwire.ray.pool(2, resources={"GPU": 1}, placement_timeout=0.2)
    eventually(lambda: living_actors() == before)


@apart
def test_actors_that_cannot_start_are_an_error_at_once():
    from shardwire.ray.worker import ShardwireWorker

    class Broken(ShardwireWorker):
        def __init__(self):
            raise ModuleNotFoundError("No module named 'shardwire'")

    cluster()
    with (
        mock.patch("shardwire.ray.pooling.ShardwireWorker", Broken),
        pytest.raises(shardwire.UnavailableError, match=r"on every node\? .*No module named"),
    ):
        shardwire.ray.pool(1)


@apart
def test_a_stream_is_read_and_mapped_elsewhere_and_counted_here():
    source = shardwire.connect(served()[0].endpoint)
    plan = shardwire.Plan(source, 16, epochs=2)
    mapped = source.map(int).map(lambda n: (n, os.getpid(), 1 / (n - 7)), lambda n, _: (n, 0, 0))
    batches = list(mapped.stream(plan, pool=shared_pool()))
    assert [[record[0] for record in batch] for batch in batches] == indices_of(plan)
    assert os.getpid() not in {record[1] for batch in batches for record in batch}
    assert source.stats()["substitutes"] == 2 and source.stats()["records"]


@apart
def test_streams_without_a_plan_do_not_repeat_their_draws_and_are_freed():
    def draws():
        with (
            numbers().map(lambda _: random.random()).stream([[0], [0]], pool=shared_pool()) as both
        ):
            return [value for [value] in both], weakref.ref(both)

    (first, stream), (second, _) = draws(), draws()
    assert len({*first, *second}) == 4
    eventually(lambda: gc.collect() >= 0 and stream() is None)


@apart
def test_a_loader_gives_the_batches_of_threads_and_processes_also_after_resuming():
    from shardwire.torch import DataLoader

    def loader(**where):
        return DataLoader(numbers().map(noisy), 16, shuffle=True, seed=3, augment=jitter, **where)

    def two_epochs(loader):
        batches = (batch for _ in range(2) for batch in loader)
        return [(batch["values"].tolist(), batch["jitter"].tolist()) for batch in batches]

    expected = two_epochs(loader(num_workers=2))
    assert two_epochs(loader(pool=shared_pool())) == expected
    # Threads share the global generators, so only the order and `augment` can be the same.
    for ours, theirs in zip(expected, two_epochs(loader(num_threads=2)), strict=True):
        assert [row[0] for row in ours[0]] == [row[0] for row in theirs[0]] and ours[1] == theirs[1]
    first, resumed = loader(pool=shared_pool()), loader(pool=shared_pool())
    batches = iter(first)
    for _ in range(5):
        next(batches)
    resumed.load_state_dict(first.state_dict())
    assert two_epochs(resumed) == expected[5:]
    assert next(batches)["values"].tolist() == expected[5][0]


@apart
def test_batches_are_writable_and_hold_nothing_of_the_object_store():
    def large(number):
        return np.frombuffer(bytes([number]) * (2 << 20), np.uint8), np.frombuffer(b"ro", np.uint8)

    # More than a node's object store holds.
    batches = list(numbers().map(large).stream(in_order(4)[:25], pool=shared_pool()))
    for number, (big, small) in enumerate(itertools.chain(*batches)):
        assert big[0] == big[-1] == number and big.flags.writeable and small.flags.writeable
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    state = get_state_from_address(cluster().address)
    eventually(lambda: get_memory_info_reply(state).store_stats.object_store_bytes_used < 1 << 20)


@apart
def test_batches_of_changing_sizes_arrive_whole():
    def record(number):
        size = [10, 40_000, 70_000, 500_000][number // 20 % 4]
        return np.random.default_rng(number).integers(256, size=size, dtype=np.uint8)

    batches = numbers().map(record).stream(in_order(4), 1 << 20, pool=shared_pool())
    for number, found in zip(range(len(RECORDS)), itertools.chain(*batches), strict=True):
        assert np.array_equal(found, record(number)) and found.flags.writeable


@apart
def test_errors_keep_their_class_and_come_in_the_place_of_their_batch():
    class Local(Exception):
        pass

    def check(number):
        if number == 35:
            raise Local("no", number)
        return threading.Lock() if number == 75 else number

    stream = numbers().map(check).stream(in_order(), pool=shared_pool())
    assert list(itertools.islice(stream, 3)) == indices_of(in_order()[:3])
    with pytest.raises(Local, match="mapping record 35") as raised:
        next(stream)
    assert raised.value.args == ("no", 35)
    stream = numbers().map(check).stream(in_order()[6:], pool=shared_pool())
    assert next(stream) == list(range(60, 70))
    with pytest.raises(TypeError, match="cannot pickle"):
        next(stream)


@apart
def test_what_actors_cannot_load_or_reach_is_explained(tmp_path):
    def first(source):
        return next(source.stream([[0]], pool=shared_pool()))

    lock = threading.Lock()
    with pytest.raises(shardwire.ConfigError, match="must be pickled"):
        first(numbers().map(lambda _: lock.locked()))
    (tmp_path / "only_here.py").write_text("def same(record): return record")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        with pytest.raises(shardwire.ConfigError, match=r"node 127.*No module named 'only_here'"):
            first(numbers().map(__import__("only_here").same))

    # To an actor, a server that has stopped is like one on another machine's loopback.
    name = write_shards(tmp_path / "train.bag", RECORDS)
    with shardwire.serve({"train": name}) as server:
        source = shardwire.connect(server.endpoint)
    with pytest.raises(shardwire.ConfigError, match="the trainer's loopback"):
        first(source)
    local = shardwire.open(name)
    assert first(local) == RECORDS[:1]
    os.remove(name)
    with pytest.raises(shardwire.ShardwireError, match=r"(?s)train\.bag.*under the same paths"):
        first(local)


@apart
def test_only_a_token_that_was_passed_reaches_the_actors_and_no_log_has_it(tmp_path):
    pool, name = shared_pool(), write_shards(tmp_path / "train.bag", RECORDS)
    with shardwire.serve({"train": name}, host=BEYOND, token=TOKEN) as server:
        source = shardwire.connect(server.endpoint, token=TOKEN, tls=False)
        assert next(source.stream([[1]], pool=pool)) == [b"1"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SHARDWIRE_TOKEN", TOKEN)
            source = shardwire.connect(server.endpoint, tls=False)
            with pytest.raises(shardwire.AuthError, match="its own token_file and SHARDWIRE_"):
                next(source.stream([[1]], pool=pool))
    logs = [file for file in Path(os.environ["RAY_TMPDIR"]).rglob("logs/**/*") if file.is_file()]
    assert logs and TOKEN.encode() not in b"".join(map(Path.read_bytes, logs))


@apart
def test_a_task_that_hangs_is_done_by_another_actor(tmp_path):
    def hang_once(number):
        if number == 150:
            with contextlib.suppress(FileExistsError):
                (tmp_path / "hung").mkdir()
                waiting.eventually((tmp_path / "go").exists, 10 * PATIENCE)
        return number

    try:
        batches = list(numbers().map(hang_once).stream(in_order(), pool=shared_pool()))
    finally:
        (tmp_path / "go").touch()
    assert batches == indices_of(in_order()) and (tmp_path / "hung").exists()


@apart
def test_a_record_that_kills_its_actors_is_named_and_another_stream_is_unharmed():
    def crash(number):
        if number == 13:
            os.kill(os.getpid(), signal.SIGKILL)
        return number

    def slow(number):
        time.sleep(0.01)
        return number

    plan, seen, done = shardwire.Plan(len(RECORDS), 2, epochs=None), [], threading.Event()
    innocent = numbers().map(slow).stream(plan, pool=shared_pool())

    def read():
        while not done.is_set():
            seen.append(next(innocent))

    reader = in_thread(read)
    stream = numbers().map(crash).stream(in_order(4)[:5], pool=shared_pool())
    assert list(itertools.islice(stream, 3)) == indices_of(in_order(4)[:3])
    with pytest.raises(shardwire.ShardwireError, match="Record 13 of 'train' kills") as raised:
        next(stream)
    assert raised.value.index == 13
    done.set()
    reader.result()
    assert [*seen, next(innocent)] == indices_of(plan[: len(seen) + 1])
    innocent.close()


@apart
def test_no_batch_changes_as_a_pool_grows_shrinks_and_loses_a_node():
    import ray

    room = {"spot": 1}
    first = ray_cluster.add_node(cluster(), num_cpus=2, resources={"spot": 2})
    plan = shardwire.Plan(len(RECORDS), 8, epochs=None)
    with new_pool(1, resources=room) as pool:
        stream = numbers().map(lambda n: (n, os.getpid())).stream(plan, 1 << 12, pool=pool)
        steps, seen = itertools.count(), set()

        def read_until_a_new_actor():
            known = len(seen)
            while len(seen) == known:
                indices, actors = zip(*next(stream), strict=True)
                assert list(indices) == plan[next(steps)].tolist()
                seen.update(actors)

        read_until_a_new_actor()
        pool.resize(2)
        read_until_a_new_actor()
        pool.resize(1)
        eventually(lambda: pool.running == 1)
        cluster().remove_node(first, allow_graceful=False)
        ray_cluster.add_node(cluster(), resources=room)
        read_until_a_new_actor()
    with pytest.raises(shardwire.ShardwireError, match="pool is closed"):
        list(stream)
    with pytest.raises(shardwire.ShardwireError, match="pool is closed"):
        numbers().stream(plan, pool=pool)
    eventually(lambda: ray.available_resources().get("spot") == 1)


@apart
def test_a_pool_stays_in_its_process():
    pool = shared_pool()
    with pytest.raises(TypeError, match="one in each rank"):
        pickle.dumps(pool)
    if not (child := os.fork()):
        try:
            numbers().stream([[0]], pool=pool)
        except shardwire.ShardwireError as error:
            os._exit("after a fork" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@apart
def test_a_program_may_end_or_shut_ray_down_while_its_pool_works():
    program = """
        import sys, ray, shardwire
        ray.init(sys.argv[1], log_to_driver=False)
        source = shardwire.connect(sys.argv[2])
        plan = shardwire.Plan(source, 8, epochs=None)
        stream = source.stream(plan, pool=shardwire.ray.pool(1))
        next(stream)
        if sys.argv[3] == "shutdown":
            ray.shutdown()
            try:
                list(stream)
            except shardwire.ShardwireError as error:
                print(error, ray.is_initialized())
    """
    arguments = cluster().address, served()[0].endpoint
    assert output_of("-c", textwrap.dedent(program), *arguments, "end") == ""
    said = output_of("-c", textwrap.dedent(program), *arguments, "shutdown")
    assert said == "Ray was shut down, and its pool with it. False\n"


@apart
def test_the_kuberay_examples_script_runs():
    script = Path(__file__).parents[3] / "docker/kubernetes/ray/trainer.py"
    arguments = served()[0].endpoint, "train", "--workers", "1"
    assert "transformed 600 records" in output_of(script, *arguments)
