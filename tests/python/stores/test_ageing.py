"""Prefixes, expiries, and what a hit does to an entry's age."""

import os

import pytest

import pagedkv
from toy import Toy, every_kind
from valkey_servers import PASSWORD, eventually, url_of

PROMPT = range(192)  # Three whole records.


def cache_with_prompt(store):
    toy = Toy(every_kind("float16")[:1])
    cache = toy.cache(stores=[store])
    toy.serve(cache, PROMPT)
    cache.flush()
    return cache


def hit_in_memory(cache):
    assert len(cache.sequence(range(201))) == len(PROMPT)
    cache.flush()
    assert cache.stats().store_errors == 0


def age(server, seconds):
    """Makes every key look as if it was last used that long ago, and returns the keys."""
    keys = server("KEYS", "*")
    for key in keys:
        server("RESTORE", key, 0, server("DUMP", key), "REPLACE", "IDLETIME", seconds)
    assert keys
    return keys


def test_keys_have_no_prefix_and_no_expiry_unless_asked(server):
    plain, first, second = (
        pagedkv.ValkeyStore(url_of(server, **options))
        for options in ({}, {"prefix": "a&b:", "ttl": 1000}, {"prefix": "c:", "ttl": 0.05})
    )
    for number, store in enumerate((plain, first, second)):
        assert store.contains(["key"]) == [False]
        store.put(["key"], [b"%d" % number])
    assert server("MGET", "key", "a&b:key") == [b"0", b"1"]
    assert server("TTL", "key") == -1 and 900 < server("TTL", "a&b:key") <= 1000
    eventually(lambda: second.contains(["key"]) == [False])


def test_a_read_renews_the_expiry_and_a_probe_does_not(server):
    store = pagedkv.ValkeyStore(url_of(server, ttl=1000))
    server("SET", "a", "1", "EX", 100)
    assert store.contains(["a"]) == [True] and server("TTL", "a") <= 100
    assert store.get(["a", "b"]) == [b"1", None] and server("TTL", "a") > 900


@pytest.mark.parametrize("ttl", [None, 1000])
def test_a_hit_in_memory_counts_as_a_use_on_the_server(server, ttl):
    store = pagedkv.ValkeyStore(url_of(server, ttl=ttl))
    cache = cache_with_prompt(store)
    keys = age(server, 5000)
    assert all(store.contains([key.decode() for key in keys]))
    assert all(server("OBJECT", "IDLETIME", key) > 4000 for key in keys)
    hit_in_memory(cache)
    assert all(server("OBJECT", "IDLETIME", key) < 1000 for key in keys)
    assert all(server("TTL", key) > 900 if ttl else server("TTL", key) == -1 for key in keys)


def test_a_hit_in_memory_counts_as_a_use_in_a_directory(tmp_path):
    cache = cache_with_prompt(pagedkv.DirectoryStore(tmp_path))
    files = list(tmp_path.glob("*.pagedkv"))
    for file in files:
        os.utime(file, (1, 1))
    hit_in_memory(cache)
    assert files and all(file.stat().st_mtime > 1 for file in files)


@pytest.mark.parametrize("ttl", [None, 1000])
def test_a_user_who_may_only_get_set_and_probe_meets_no_error(server, ttl):
    server("ACL", "SETUSER", "ann", "on", f">{PASSWORD}", "~*", "+get", "+set", "+exists")
    store = pagedkv.ValkeyStore(url_of(server, username="ann", ttl=ttl))
    cache = cache_with_prompt(store)
    keys = [key.decode() for key in server("KEYS", "*")]
    assert keys and store.get(keys) == server("MGET", *keys)
    hit_in_memory(cache)
    server("DEL", keys[0])
    server("CONFIG", "RESETSTAT")
    hit_in_memory(cache)
    assert all(store.get(keys))  # The hit has put back what was missing.
    assert b"NOPERM" not in server("INFO", "errorstats")  # It asks only once.
