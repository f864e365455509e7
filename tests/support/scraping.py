"""Reads a server's metrics as Prometheus would."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families

_DIRECTLY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def metrics_text(endpoint):
    with _DIRECTLY.open(f"http://{endpoint}/metrics", timeout=30) as reply:
        return reply.read().decode()


def metric(endpoint, name, **labels):
    """The sum of the series that have those labels. There must be one."""
    values = [
        sample.value
        for family in text_string_to_metric_families(metrics_text(endpoint))
        for sample in family.samples
        if sample.name == f"shardwire_{name}" and labels.items() <= sample.labels.items()
    ]
    assert values, f"there is no {name} with {labels}"
    return sum(values)
