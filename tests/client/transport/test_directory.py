import contextlib
import copy
import pickle

import pytest

import shardwire
from shardwire.transport.call import NoAnswerError
from shardwire.transport.directory import Directory, ask
from shardwire.transport.lookup import listens
from support.waiting import eventually


def test_a_source_follows_its_directory_and_outlives_it(train_paths, records):
    with shardwire.serve({"train": train_paths}) as first:
        listed = [first.endpoint]
        directory = Directory("127.0.0.1", listed.copy)
        source = shardwire.connect(directory.name, timeout=30)
        pickled = pickle.dumps(source)
        assert source[0] == records[0]
    with shardwire.serve({"train": train_paths}) as second:
        listed[0] = second.endpoint
        assert source[1] == records[1]
        assert pickle.loads(pickled)[2] == records[2]
        directory.close()
        eventually(lambda: not listens(directory.name))
        assert source[3] == records[3]


def test_a_timeout_says_that_the_directory_is_gone_too(train_paths):
    with shardwire.serve({"train": train_paths}) as server:
        directory = Directory("127.0.0.1", [server.endpoint].copy)
        source = shardwire.connect(directory.name, timeout=2)
    directory.close()
    with pytest.raises(shardwire.UnavailableError, match="started the servers does not answer"):
        source[0]


def test_a_directory_answers_again_after_its_listing_has_failed(caplog):
    answers = [["127.0.0.1:1"]]
    with contextlib.closing(Directory("127.0.0.1", answers.pop)) as directory:
        ask(directory.name)
        with pytest.raises(NoAnswerError):
            ask(directory.name)
        answers.append(["127.0.0.1:2"])
        assert ask(directory.name) == ("127.0.0.1:2",)
    assert "pop from empty list" in caplog.text


def test_a_directory_answers_only_its_own_key():
    listed = ["127.0.0.1:1", "[::1]:2"]
    with contextlib.closing(Directory("127.0.0.1", listed.copy)) as directory:
        other = copy.copy(directory.name)
        other.key = bytes(len(other.key))
        with pytest.raises(NoAnswerError):
            ask(other)
        assert list(ask(directory.name)) == listed
