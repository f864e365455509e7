"""Runs the recipe in docs/training.md, as it is printed there, in real JAX processes."""

import contextlib
import json
import re
from pathlib import Path

import shardwire
from support.ports import free_ports
from support.programs import start_python

DOCS = Path(__file__).parents[3] / "docs" / "training.md"

# The model counts how often each record was trained on, summed over the processes.
PROGRAM = """
    import functools, json, sys
    import jax, numpy as np
    from jax.sharding import NamedSharding, PartitionSpec
    import shardwire
    from support.shards import index_of

    recipe, endpoint, folder, coordinator = sys.argv[1:5]
    rank, hosts, last_step = map(int, sys.argv[5:])
    if hosts > 1:
        from jax._src.lib import _jax

        # Gloo would listen on the address of the host's name, and JAX has no setting for it.
        _jax.make_gloo_tcp_collectives = functools.partial(
            _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
        )
        jax.distributed.initialize(
            coordinator,
            hosts,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
        )
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    whole, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))
    count = jax.jit(lambda counts, indices: counts.at[indices].add(1), out_shardings=whole)
    steps = 0

    class Preempted(Exception):
        pass

    def train_step(params, batch):
        global steps
        if steps == last_step:
            raise Preempted
        steps += 1
        local = np.array([index_of(record) for record in batch], np.int32)
        indices = jax.make_array_from_process_local_data(split, local)
        return {"counts": count(params["counts"], indices)}

    exec(recipe)
    source = shardwire.connect(endpoint)
    zeros = jax.make_array_from_process_local_data(whole, np.zeros(len(source), np.int32))
    try:
        counts = train(source, {"counts": zeros}, train_step, folder, save_every=3)["counts"]
    except Preempted:
        counts = zeros
    print(json.dumps({"steps": steps, "counts": np.asarray(counts).tolist()}))
"""


def run_hosts(hosts, endpoint, folder, last_step=-1):
    blocks = re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)
    (recipe,) = (block for block in blocks if "def train(" in block)
    coordinator = f"127.0.0.1:{free_ports(1)[0]}"
    environment = {"JAX_PLATFORMS": "cpu", "no_grpc_proxy": "127.0.0.1"}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(hosts):
            arguments = recipe, endpoint, folder, coordinator, rank, hosts, last_step
            process = stack.enter_context(start_python(PROGRAM, *arguments, env=environment))
            stack.callback(process.kill)
            processes.append(process)
        results = []
        for process in processes:
            output, errors = process.communicate(timeout=150)
            assert process.returncode == 0, errors
            results.append(json.loads(output.splitlines()[-1]))
    return results


def test_a_checkpoint_of_two_hosts_restores_on_one(server, remote, tmp_path):
    stopped = run_hosts(2, server.endpoint, tmp_path, last_step=4)
    assert [host["steps"] for host in stopped] == [4, 4]
    (resumed,) = run_hosts(1, server.endpoint, tmp_path)

    settings = {"batch_size": 256, "epochs": 2, "tail": "fill"}
    before = [shardwire.Plan(remote, rank=rank, world_size=2, **settings)[:3] for rank in (0, 1)]
    after = shardwire.Plan(remote, state=before[0].state(3), **settings)
    expected = [0] * len(remote)
    for plan in *before, after:
        for batch in plan:
            for index in batch:
                expected[index] += 1
    assert resumed == {"steps": len(after), "counts": expected}
    assert min(expected) == 2
