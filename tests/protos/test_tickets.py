import time

from shardwire_server.lane import tickets


def test_a_ticket_expires(monkeypatch):
    ticket, now = tickets.issue(b"secret"), time.monotonic()
    assert tickets.is_valid(b"secret", ticket)
    monkeypatch.setattr(time, "monotonic", lambda: now + 61)
    assert not tickets.is_valid(b"secret", ticket)
