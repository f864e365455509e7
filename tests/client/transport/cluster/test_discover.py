import socket

import pytest

import shardwire
from shardwire import UnavailableError
from shardwire.transport.call import NoAnswerError
from shardwire.transport.grpc import channels
from shardwire.transport.grpc.link import GrpcLink
from support.waiting import eventually


@pytest.fixture
def refusing():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_a_failed_connect_stops_dialling(refusing):
    with pytest.raises(UnavailableError, match="is a server running there"):
        shardwire.connect(refusing, connect_timeout=0.1)
    eventually(lambda: channels.Target(refusing) not in channels._channels)


def test_a_server_that_says_why_it_is_not_ready_is_not_taken_for_absent(refusing, monkeypatch):
    def describe(*_):
        raise NoAnswerError("it is still being opened", reported=True)

    def message():
        with pytest.raises(UnavailableError) as caught:
            shardwire.connect(refusing, connect_timeout=0.1)
        return "still being opened" in str(caught.value) and str(caught.value)

    monkeypatch.setattr(GrpcLink, "describe", describe)
    assert "is a server running" not in eventually(message)
