"""The Grafana dashboard asks only for what a real server exports."""

import json
import re
import secrets
from collections import defaultdict
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import shardwire
from support.commands import serving
from support.ports import free_ports
from support.scraping import metrics_text

DASHBOARD = json.loads((Path(__file__).parents[2] / "docker/grafana/shardwire.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
QUERIES = [target["expr"] for target in TARGETS] + [
    variable["query"] for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"
]
ADDED_BY_PROMETHEUS = {"job", "instance"}
FUNCTIONS = {"count", "histogram_quantile", "label_values", "max", "min", "rate", "sum", "time"}
KEYWORDS = FUNCTIONS | {"by", "or", "vector"}


def names_in(query: str) -> tuple[set[str], set[str]]:
    """The metrics and the labels. Any other word counts as a label, so no misspelling passes."""
    words = set(re.findall(r"\b[A-Za-z_]\w*", re.sub(r'"[^"]*"|\$\w+', "", query))) - KEYWORDS
    metrics = {word for word in words if word.startswith("shardwire_")}
    return metrics, words - metrics


@pytest.fixture(scope="module")
def exported(train_paths):
    """The labels of each metric, from a server that has had a read and an error."""
    (port,) = free_ports(1)
    env = {"SHARDWIRE_METRICS_PORT": str(port), "SHARDWIRE_TOKEN": secrets.token_hex()}
    with serving(f"train={train_paths}", env=env) as endpoint:
        with shardwire.connect(endpoint, token=env["SHARDWIRE_TOKEN"]) as source:
            source.get_batch(range(100))
        with pytest.raises(shardwire.AuthError):
            shardwire.connect(endpoint)
        text = metrics_text(f"127.0.0.1:{port}")
    labels = defaultdict(set)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels[sample.name].update(sample.labels)
    return dict(labels)


def test_every_metric_and_label_of_a_query_is_exported(exported):
    for query in QUERIES:
        metrics, labels = names_in(query)
        assert metrics and metrics <= exported.keys(), query
        for metric in metrics:
            assert labels <= exported[metric] | ADDED_BY_PROMETHEUS, query


def test_legends_name_labels_that_their_queries_keep():
    for target in TARGETS:
        kept = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", target["expr"])))
        assert set(re.findall(r"{{(.*?)}}", target["legendFormat"])) <= set(kept), target


def test_queries_use_only_variables_that_are_defined():
    defined = {variable["name"] for variable in DASHBOARD["templating"]["list"]}
    assert set(re.findall(r"\$(\w+)", " ".join(QUERIES))) <= defined | {"__rate_interval"}
