"""The warning about a Redis that can drop a ledger."""

import pytest

from governor import Governor
from governor.testing import ScriptedModel
from tests.support.redis import Cluster, RedisServer
from tests.support.store_fixtures import require


@pytest.fixture
def warnings_on(caplog):
    require("redis-server")

    def use(store):
        with Governor({"budget": {"shared": [{"max_tokens": 10_000}]}}, store=store) as gov:
            for _ in range(2):
                assert gov.wrap(ScriptedModel(["Hello"])).invoke("Hi").text == "Hello"
        return caplog.messages

    return use


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-ttl"])
def test_an_eviction_policy_is_reported_once_where_config_is_forbidden(warnings_on, policy):
    with RedisServer(f"maxmemory-policy {policy}", 'rename-command CONFIG ""') as server:
        [warning] = warnings_on(server.url)
    assert policy in warning
    assert "Set maxmemory-policy to noeviction" in warning


@pytest.mark.parametrize("setting", ["maxmemory-policy noeviction", 'rename-command INFO ""'])
def test_a_safe_or_unknown_policy_is_not_reported(warnings_on, setting):
    with RedisServer(setting) as server:
        assert warnings_on(server.url) == []


@pytest.mark.slow
def test_one_node_of_a_cluster_is_enough(warnings_on):
    with Cluster() as cluster:
        cluster.nodes[2].admin.config_set("maxmemory-policy", "allkeys-lfu")
        [warning] = warnings_on(cluster.url)
    assert "allkeys-lfu" in warning
