import pytest

import pagedkv
from valkey_servers import PASSWORD, SLOTS, Replicated, Server, eventually, url_of


def test_the_first_call_after_a_failover_finds_the_new_primary(tmp_path, stack, authority):
    servers = Replicated(tmp_path, stack, authority=authority)
    store = pagedkv.ValkeyStore(servers.url())
    assert store.put(["a"], [b"1"]) == [True]
    servers.fail_over()
    assert store.put(["b"], [b"2"]) == [True]
    assert store.get(["a", "b"]) == [b"1", b"2"]
    assert pagedkv.ValkeyStore(servers.url()).get(["b"]) == [b"2"]
    servers.rejoin()
    servers.fail_over()
    assert store.put(["c"], [b"3"]) == [True]
    assert servers.primary("MGET", "a", "b", "c") == [b"1", b"2", b"3"]


def test_follows_a_change_of_roles_with_the_least_of_permissions(tmp_path, stack):
    servers = Replicated(tmp_path, stack)
    old, new = servers.primary, servers.replica
    for server in (old, new):
        server("ACL", "SETUSER", "ann", "on", f">{PASSWORD}", "~*", "+get", "+set", "+exists")
    store = pagedkv.ValkeyStore(url_of(new, old, username="ann"))
    assert store.put(["a"], [b"1"]) == [True]
    assert b"READONLY" not in new("INFO", "errorstats")
    new.catch_up_with(old)
    new("REPLICAOF", "NO", "ONE")
    old("REPLICAOF", "127.0.0.1", new.port)
    assert store.put(["b"], [b"2"]) == [True]
    assert new("MGET", "a", "b") == [b"1", b"2"]
    assert old("ACL", "LOG") == new("ACL", "LOG") == []


@pytest.mark.parametrize("ttl", [None, 3600])
def test_a_replica_serves_reads_while_there_is_no_primary(tmp_path, stack, ttl):
    servers = Replicated(tmp_path, stack)
    store = pagedkv.ValkeyStore(servers.url(ttl=ttl))
    store.put(["a"], [b"1"])
    servers.replica.catch_up_with(servers.primary)
    servers.primary.stop()
    assert store.get(["a", "b"]) == [b"1", None]
    with pytest.raises(pagedkv.IoError, match="READONLY"):
        store.put(["b"], [b"2"])
    servers.replica("REPLICAOF", "NO", "ONE")
    assert store.put(["b"], [b"2"]) == [True]


def test_leaves_a_primary_that_has_gone_silent(tmp_path, stack):
    servers = Replicated(tmp_path, stack)
    store = pagedkv.ValkeyStore(servers.url(timeout=0.3))
    eventually(lambda: store.put(["a"], [b"1"]))
    with servers.primary.stalled():
        servers.replica("REPLICAOF", "NO", "ONE")
        eventually(lambda: store.put(["b"], [b"2"]))
    assert servers.replica("GET", "b") == b"2"


def test_a_clusters_replica_is_learnt_and_takes_over(tmp_path, stack):
    options = ["--cluster-enabled", "yes", "--repl-ping-replica-period", "1"]
    primary, replica = (stack.enter_context(Server(tmp_path, *options)) for _ in range(2))
    primary("CLUSTER", "ADDSLOTSRANGE", 0, SLOTS - 1)
    primary("CLUSTER", "MEET", "127.0.0.1", replica.port, replica.bus_port)
    early = pagedkv.ValkeyStore(primary.url())  # It has the map before there is a replica.
    eventually(lambda: early.put(["a"], [b"1"]))
    name = primary("CLUSTER", "MYID")
    eventually(lambda: name in replica("CLUSTER", "NODES"))
    replica("CLUSTER", "REPLICATE", name)
    eventually(lambda: early.put(["a"], [b"1"]) and len(primary("CLUSTER", "SLOTS")[0]) == 4)
    replica.catch_up_with(primary)

    primary("CONFIG", "RESETSTAT")
    eventually(lambda: early.get(["a"]) and b"cluster|slots" in primary("INFO", "commandstats"), 20)
    late = pagedkv.ValkeyStore(primary.url())
    assert late.get(["a"]) == [b"1"]
    primary.stop()
    replica("CLUSTER", "FAILOVER", "TAKEOVER")
    for store in (early, late, pagedkv.ValkeyStore(url_of(primary, replica))):
        eventually(lambda store=store: store.put(["b"], [b"2"]), seconds=20)
        assert store.get(["a", "b"]) == [b"1", b"2"]
