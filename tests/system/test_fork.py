import multiprocessing
import os

import pytest

import shardwire
from support.programs import run_python

# These faults pass small samples. `make fork-stress` sets thousands.
FORKS = int(os.environ.get("SHARDWIRE_TEST_FORKS", "80"))


def read_in_worker(source, results):
    results.put((source[5], source.get_batch([1, 2]), list(source.stream([[3], [4]]))))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_read_while_the_parent_is_in_the_middle_of_a_stream(source, records, method):
    context = multiprocessing.get_context(method)
    results = context.Queue()
    plan = shardwire.Plan(source, 50, seed=3, epochs=3)
    with source.stream(plan, max_bytes=100_000) as batches:
        received = [next(batches)]
        workers = [context.Process(target=read_in_worker, args=(source, results)) for _ in "ab"]
        for worker in workers:
            worker.start()
            received.append(next(batches))
        received += batches
    assert received == [[records[index] for index in batch] for batch in plan]
    for _ in workers:
        assert results.get(timeout=60) == (records[5], records[1:3], [[records[3]], [records[4]]])
    for worker in workers:
        worker.join(60)
        assert worker.exitcode == 0


def test_a_child_can_neither_use_nor_harm_its_parents_stream_and_server(transport, train_paths):
    program = """
        import os, sys, shardwire
        with shardwire.serve({"train": sys.argv[1]}) as server:
            source = shardwire.connect(server.endpoint, timeout=20)
            with source.stream(shardwire.Plan(source, 10), max_bytes=50_000) as batches:
                next(batches)
                if not os.fork():
                    try:
                        next(batches)
                    except shardwire.ShardwireError as error:
                        print(error)
                    sys.exit()
                os.wait()
                print(len(list(batches)))
    """
    assert run_python(program, train_paths).splitlines() == [
        "A stream stays in the process that started it; call stream() again in this one.",
        "499",
    ]


def test_a_child_names_the_setting_under_which_it_would_hang(server):
    program = """
        import os, sys, shardwire
        source = shardwire.connect(sys.argv[1])
        if not os.fork():
            try:
                source[0]
            except shardwire.ConfigError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "spawn" in run_python(program, server.endpoint, env={"GRPC_ENABLE_FORK_SUPPORT": "0"})


STRESS = """
    import gc, os, signal, sys, threading, shardwire
    from support.shards import index_of

    connect = shardwire.connect
    gc.freeze()  # the modules, so that each child collects only what the source has made
    sys.setswitchinterval(1e-5)
    source = connect(sys.argv[1], timeout=30)
    done, passes = threading.Event(), []

    def single():
        while not done.is_set():
            assert index_of(source[7]) == 7

    def batched():
        while not done.is_set():
            assert list(map(index_of, source.get_batch(range(200)))) == list(range(200))

    def streamed():
        plan = shardwire.Plan(source, 32, epochs=None)
        for indices, batch in zip(plan, source.stream(plan, max_bytes=1 << 18)):
            assert list(map(index_of, batch)) == indices.tolist()
            if done.is_set():
                return

    def child(index):
        signal.alarm(30)  # a child that hangs is a failure, not the end of the test
        gc.collect()
        good = index_of(source[index]) == index_of(next(source.stream([[index]]))[0]) == index
        os._exit(0 if good else 1)

    threads = [threading.Thread(target=work) for work in (single, batched, streamed)]
    for thread in threads:
        thread.start()
    statuses = []
    while len(statuses) < int(sys.argv[2]):
        starting = source.stream(shardwire.Plan(source, 512, epochs=None), max_bytes=4 << 20)
        next(starting)
        children = [os.fork() or child(index) for index in range(4)]
        statuses += [os.waitpid(pid, 0)[1] for pid in children]
    gc.unfreeze()  # or bagz reports its objects as leaked at the exit
    done.set()
    for thread in threads:
        thread.join()
    assert bool(source.stats()["direct_fetches"]) != bool(os.environ["SHARDWIRE_NO_DIRECT"])
    print(sum(map(bool, statuses)), "failed,", source.stats()["retries"], "retries")
"""


def test_forks_under_stress_harm_neither_child_nor_parent(transport, server):
    environment = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}  # 3.12 warns of threads
    output = run_python(STRESS, server.endpoint, FORKS, timeout=90 + FORKS, env=environment)
    assert output == "0 failed, 0 retries\n"
