import os
import re
import signal
import socket

import pytest

from support.commands import started, succeeds


def test_demo_checks_every_record_and_cleans_up(tmp_path):
    output = succeeds("demo", "--workers", 2, env={"TMPDIR": str(tmp_path)})
    files = int(re.search(r"packed ([\d,]+) files", output)[1].replace(",", ""))
    assert files > 100
    assert f"2 workers: all {files * 10:,} records match their files" in output
    assert "records/s" in output
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)]
)
def test_a_stopped_demo_is_quiet_and_leaves_no_file_or_server(tmp_path, send, number):
    with started(
        "demo",
        env={"TMPDIR": str(tmp_path)},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # the test run may ignore it
    ) as demo:
        demo.stdout.readline()
        port = int(demo.stdout.readline().rpartition(b":")[2])
        send(demo.pid, number)
        assert demo.communicate() == (b"", b"")
        assert demo.returncode == 128 + number
    assert not os.listdir(tmp_path)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
