"""Serves and reads in processes that pass for macOS, and lack what only Linux has."""

import pytest
import trustme

from support.programs import python_path, run_python
from support.shards import write_shards
from support.web_servers import WebServer

SITE = """
import mmap, os, re, resource, select, socket, sys, sysconfig

# These choose their own code by the platform, and must go on running on this one.
import asyncio, ssl, tempfile, urllib.request, uuid
import numpy

tempfile._O_TMPFILE_WORKS = False
sysconfig.get_config_vars()
sys.platform = "darwin"
for module, names in {
    os: "memfd_create|sched_.etaffinity|pidfd_open|eventfd.*|posix_fa.*|POSIX_FADV_.*|fdatasync"
    "|.*xattr|pipe2|splice|copy_file_range|O_(PATH|TMPFILE|DIRECT|NOATIME)|RWF_.*|getrandom",
    mmap: "MAP_POPULATE|MADV_(DONTFORK|HUGEPAGE|NOHUGEPAGE|DONTDUMP|REMOVE)",
    resource: "RUSAGE_THREAD|prlimit",
    select: "POLLRDHUP",
    socket: "AF_NETLINK|MSG_MORE|SO_PEERCRED|SOCK_(NONBLOCK|CLOEXEC)"
    "|TCP_(CORK|QUICKACK|KEEPIDLE|USER_TIMEOUT|INFO)",
}.items():
    for name in list(filter(re.compile(names).fullmatch, vars(module))):
        delattr(module, name)
socket.SO_REUSEADDR = socket.SO_KEEPALIVE  # there it allows no second bind to one address
set_option, NOTSENT_LOWAT = socket.socket.setsockopt, {0x201: 25, 25: -1}
socket.socket.setsockopt = lambda self, level, name, value: set_option(
    self, level, NOTSENT_LOWAT.get(name, name), value
)


def refuse(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/", "/dev/shm")):
        raise FileNotFoundError(2, "No such file or directory", arguments[0])


sys.addaudithook(refuse)
"""


@pytest.fixture
def run_elsewhere(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    env = {"PYTHONPATH": f"{tmp_path}:{python_path()}"}
    return lambda code, *arguments: run_python(code, *arguments, env=env)


def test_records_are_served_by_the_lane_and_under_tls(run_elsewhere, tmp_path):
    records = [bytes([number]) * 100 * number for number in range(200)]
    write_shards(tmp_path / "train@2.bagz", records)
    authority = trustme.CA()
    pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes()
    (tmp_path / "tls.pem").write_bytes(pem + authority.cert_pem.bytes())
    code = """
        import sys, shardwire
        from support.lanes import settled_on_transport

        assert sys.platform == "darwin"
        datasets, pem = {"train": sys.argv[1]}, sys.argv[2]
        records = [bytes([number]) * 100 * number for number in range(200)]
        with shardwire.serve(datasets, token="t", metrics_port=0) as server:
            with shardwire.connect(server.endpoint, token="t") as source:
                print(list(settled_on_transport(source)) == records)
        with shardwire.serve(datasets, token="t", tls_cert=pem, tls_key=pem) as server:
            with shardwire.connect(server.endpoint, token="t", tls=shardwire.Tls(pem)) as source:
                print(list(source) == records)
    """
    assert run_elsewhere(code, tmp_path / "train@2.bagz", tmp_path / "tls.pem") == "True\nTrue\n"


def test_files_are_indexed_and_cached_from_a_folder_and_from_a_store(run_elsewhere, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.jsonl").write_text("".join(f"{number}\n" for number in range(1000)))
    with WebServer({"a.jsonl": (tmp_path / "data" / "a.jsonl").read_bytes()}) as web:
        code = """
            import sys, shardwire

            for path in sys.argv[2:] * 2:
                with shardwire.open(path, cache_dir=sys.argv[1]) as source:
                    print(sum(source))
        """
        output = run_elsewhere(code, tmp_path / "cache", tmp_path / "data", f"{web.url}/a.jsonl")
    assert output.split() == ["499500"] * 4


def test_what_only_linux_can_do_safely_is_refused(run_elsewhere, tmp_path):
    (tmp_path / "a.jsonl").write_text("1\n")
    code = """
        import sys, shardwire

        for options in ({}, {"token": "t", "workers": 2}):
            try:
                shardwire.serve({"train": sys.argv[1]}, **options)
            except shardwire.ConfigError as error:
                print(error)
    """
    without_token, with_workers = run_elsewhere(code, tmp_path / "a.jsonl").splitlines()
    assert "Every user of this host could read" in without_token
    assert "use one worker" in with_workers
