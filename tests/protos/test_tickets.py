import time

from shardwire_protos import lane


def test_a_ticket_expires(monkeypatch):
    ticket, now = lane.issue_ticket(b"secret"), time.monotonic()
    assert lane.is_valid_ticket(b"secret", ticket)
    monkeypatch.setattr(time, "monotonic", lambda: now + 61)
    assert not lane.is_valid_ticket(b"secret", ticket)
