import errno
import re
import tempfile
import time
from pathlib import Path
from urllib.parse import quote

import pytest

import pagedkv
from binding import run_python
from valkey_servers import PASSWORD, SLOTS, Server, eventually, impostor, url_of

KEYS = [f"key-{n}" for n in range(90)]
VALUES = [key.encode() * 100 for key in KEYS]


def redirections(cluster, kind):
    stats = b"".join(node("INFO", "errorstats") for node in cluster.nodes).decode()
    return sum(map(int, re.findall(rf"errorstat_{kind}:count=(\d+)", stats)))


def test_takes_the_user_the_password_and_the_database_from_the_url(server):
    password = "p@ss:w/rd?%"
    server("ACL", "SETUSER", "ann", "on", f">{password}", "~*", "+get", "+set", "+select")
    url = server.url("/3?timeout=30", f"ann:{quote(password, safe='')}@")
    store = pagedkv.ValkeyStore(url.replace("valkey:", "redis:"))
    assert store.put(["a"], [b"1"]) == [True]
    assert (server("GET", "a", database=3), server("GET", "a")) == (b"1", None)
    assert repr(store) == f"<pagedkv.ValkeyStore at valkey://127.0.0.1:{server.port}/3>"
    assert pagedkv.ValkeyStore(server.url("/3", f"{PASSWORD}@")).get(["a"]) == [b"1"]


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("http://:hunter2@127.0.0.1", "starts with neither"),
        ("hunter2", "starts with neither"),
        ("valkey://ann:hunter2", "port"),
        ("valkey://:hunter2@", "no valid host"),
        ("valkey://:hunter2@127.0.0.1\0", "no valid host"),
        ("valkey://:hunter2@127.0.0.1:65536", "port"),
        ("valkey://:hunter2@[::1", "IPv6"),
        ("valkey://:hunter2%@127.0.0.1", "hexadecimal"),
        ("valkey://127.0.0.1/hunter2", "database"),
        ("valkey://:hunter2@127.0.0.1,", "no valid host"),
        ("valkey://:hunter2@127.0.0.1?expiry=1", "unknown option 'expiry'; the options are db, "),
        ("valkey://127.0.0.1?password:hunter2", "unknown option 'password'"),
        ("valkey://127.0.0.1?password=a&hunter2=b", "unknown option after password"),
        ("valkey://:hunter2@127.0.0.1?prefix", "prefix without a value"),
        ("valkey://:hunter2@127.0.0.1?prefix=a&prefix=b", "prefix twice"),
        ("valkey://:hunter2@127.0.0.1?prefix=a@localhost", "@ in an option"),
        ("valkey://:hunter2@127.0.0.1?ttl=0", "has a ttl"),
        ("valkey://:hunter2@127.0.0.1?ttl=nan", "has a ttl"),
        ("valkey://:hunter2@127.0.0.1?ssl_ca_certs=a", "ssl_ca_certs but no TLS"),
        ("valkeys://:hunter2@127.0.0.1?ssl_cert_reqs=none", "always verified"),
        ("valkeys://:hunter2@127.0.0.1?ssl_check_hostname=false", "always verified"),
        ("valkeys://:hunter2@127.0.0.1?ssl_ca_certs=", "ssl_ca_certs that is empty"),
        ("valkeys://:hunter2@127.0.0.1?ssl_keyfile=a", "without ssl_certfile"),
        ("unix://:hunter2@socket", "no absolute path"),
        ("unix://:hunter2@/a%00b", "no absolute path"),
        ("unix://:hunter2@/" + "a" * 107, "path of 108 bytes"),
        ("valkey://:hunter2@127.0.0.1?timeout=0", "has a timeout"),
        ("valkey://:hunter2@127.0.0.1?timeout=1s", "has a timeout"),
        ("valkey://:hunter2\ud800@127.0.0.1", "Unicode"),
        (b"valkey://:hunter2@127.0.0.1", "of type bytes"),
    ],
)
def test_refuses_a_bad_url_without_quoting_it(url, problem):
    with pytest.raises(pagedkv.InvalidArgument, match=problem) as caught:
        pagedkv.ValkeyStore(url)
    assert "hunter2" not in repr(caught.value)


def test_shows_where_a_url_leads():
    assert "//[::1]:6379/0>" in repr(pagedkv.ValkeyStore("valkey://[::1]/"))
    assert "//localhost:7/2>" in repr(pagedkv.ValkeyStore("valkey://:a@b/c?d@localhost:7/2"))
    assert "//a:1,[::1]:6379/2>" in repr(pagedkv.ValkeyStore("valkey://a:1,[::1]?db=2&password=x"))
    assert repr(pagedkv.ValkeyStore("unix:///run/a@b?password=x")).endswith(" unix:///run/a@b>")


def test_takes_the_urls_of_unix_sockets_that_the_official_client_takes(tmp_path):
    valkey = pytest.importorskip("valkey")
    # A test's own folder may be too long a path for a socket.
    with tempfile.TemporaryDirectory(suffix="@a b") as folder:
        path = quote(f"{folder}/socket", safe="/@")
        with Server(tmp_path, "--unixsocket", f"{folder}/socket") as server:
            server("ACL", "SETUSER", "ann", "on", ">a b&", "~*", "+@all")
            eventually(Path(folder, "socket").exists)
            for url in [
                f"unix://:{PASSWORD}@{path}?socket_timeout=30",
                f"unix:{path}?password={PASSWORD}&db=1&socket_timeout=30",
                f"unix://ann@{path}?db=2&password=a+b%26&socket_timeout=30",
                f"unix://{path}?db=3&username=ann&password=a%20b%26&socket_timeout=30",
            ]:
                assert pagedkv.ValkeyStore(url).put(["a"], [url.encode()]) == [True]
                with valkey.from_url(url) as client:
                    assert client.get("a") == url.encode()
        with pytest.raises(pagedkv.IoError, match="a b/socket: Connection refused"):
            pagedkv.ValkeyStore(url).get(["a"])


def test_says_why_it_was_turned_away_but_not_the_password(server, tmp_path):
    # Without AUTH, a server quotes the arguments of the unknown command.
    with Server(tmp_path, "--rename-command", "AUTH", "") as echoing:
        for url, reason in [
            (server.url(credentials=f":{PASSWORD}x@"), "refused the user or the password"),
            (echoing.url(), "refused the user or the password"),
            (server.url(credentials=""), "NOAUTH"),
            (server.url("/99"), "refused database 99"),
        ]:
            with pytest.raises(pagedkv.IoError, match=reason) as caught:
                pagedkv.ValkeyStore(url).get(["a"])
            assert PASSWORD not in repr(caught.value)


def test_a_refused_command_fails_alone(server):
    store = pagedkv.ValkeyStore(server.url())
    server("LPUSH", "list", "x")
    store.put(["a"], [b"1"])
    assert store.get(["list", "a"]) == [None, b"1"]
    server("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(pagedkv.IoError, match="OOM"):
        store.put(["b"], [b"2"])
    assert store.get(["a", "b"]) == [b"1", None]


def test_reconnects_to_a_server_that_was_gone(server):
    store = pagedkv.ValkeyStore(server.url("/2?timeout=30"))
    store.put(["a"], [b"1"])
    server("CLIENT", "KILL", "TYPE", "normal")
    assert store.get(["a"]) == [b"1"]
    server.stop()
    with pytest.raises(pagedkv.IoError, match=f"127.0.0.1:{server.port}: Connection refused"):
        store.get(["a"])
    server.start()
    eventually(lambda: store.put(["a"], [b"2"]))
    assert server("GET", "a", database=2) == b"2"


def test_gives_up_on_a_stalled_server_and_never_takes_its_late_answers(server):
    reader, writer = (pagedkv.ValkeyStore(server.url("?timeout=0.2")) for _ in range(2))
    for store in (reader, writer):
        eventually(lambda store=store: all(store.put(KEYS, VALUES)))
    with server.stalled():
        for call in (lambda: reader.get(KEYS[:1]), lambda: writer.put(["big"], [bytes(2**25)])):
            with pytest.raises(pagedkv.IoError, match="no answer within 200 ms") as caught:
                call()
            assert caught.value.errno == errno.ETIMEDOUT
    assert eventually(lambda: reader.get([KEYS[1], "big"])) == [VALUES[1], None]


def test_gives_up_on_a_server_that_trickles():
    def trickle(connection, _):
        connection.sendall(b"$1000000\r\n")
        while True:
            connection.sendall(b"x")
            time.sleep(0.01)

    with impostor(trickle) as url, pytest.raises(pagedkv.IoError, match="no answer"):
        pagedkv.ValkeyStore(url + "?timeout=0.2").get(["a"])


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        ("HTTP/1.1 400 Bad Request\r\n", "not in Valkey's protocol"),
        ("*2000000000\r\n", "not in Valkey's protocol"),
        ("-MOVED 5 :PORT\r\n", "too many redirections"),
        ("-MOVED 16384 :PORT\r\n", "MOVED 16384"),
        ("-MOVED 5 ?:PORT\r\n", r"MOVED 5 \?"),  # Not this node, but one without a name.
        ("-ASK \r\n", "ASK"),
        (":1\r\n", "answer to GET is of the wrong type"),
    ],
)
def test_nonsense_from_a_server_is_an_error(reply, problem):
    def answer(connection, port):
        while connection.recv(4096):
            connection.sendall(reply.replace("PORT", str(port)).encode())

    with impostor(answer) as url, pytest.raises(pagedkv.IoError, match=problem):
        pagedkv.ValkeyStore(url + "?timeout=30").get(["a"])


def test_connects_anew_when_its_server_has_become_a_replica():
    replies = iter([b"-READONLY You can't write against a read only replica.\r\n", b"+OK\r\n"])

    def answer(connection, _):
        reply = next(replies)
        while connection.recv(4096):
            connection.sendall(reply)

    with impostor(answer) as url:
        store = pagedkv.ValkeyStore(url + "?timeout=30")
        with pytest.raises(pagedkv.IoError, match="READONLY"):
            store.put(["a"], [b"1"])
        assert store.put(["a"], [b"1"]) == [True]


def test_tries_again_when_an_idle_connection_has_gone_silent():
    connections = []

    def answer(connection, _):
        connections.append(connection)
        while request := connection.recv(4096):
            if b"later" not in request or len(connections) > 1:
                connection.sendall(b":1\r\n")

    with impostor(answer) as url:
        store = pagedkv.ValkeyStore(url + "?timeout=0.5")
        assert store.contains(["first"]) == [True]
        time.sleep(0.6)
        assert store.contains(["later"]) == [True]
    assert len(connections) == 2


def test_keeps_its_connections_alive(server):
    store = pagedkv.ValkeyStore(server.url())
    store.get(["a"])

    def timers():  # Of established connections to the server. In proc(5), 2 is keep-alive's.
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        return [row[5][:2] for row in rows if row[2:4] == [f"0100007F:{server.port:04X}", "01"]]

    eventually(lambda: timers() == ["02"], seconds=5)


@pytest.mark.parametrize("limit", ["proto-max-bulk-len", "client-query-buffer-limit"])
@pytest.mark.parametrize("tls", [False, True])
def test_a_value_above_the_servers_limit_fails_alone(tmp_path, request, limit, tls):
    authority = request.getfixturevalue("authority") if tls else None
    with Server(tmp_path, f"--{limit}", "2mb", authority=authority) as server:
        store = pagedkv.ValkeyStore(url_of(server))
        values = [b"1", bytes(2**23), bytes(2**20), bytes(2**21 + 2**20), b"5"]
        assert store.put(list("abcde"), values) == [True, False, True, False, True]
        with pytest.raises(pagedkv.IoError, match=f"{2**23} bytes.*{limit}") as caught:
            store.put(["b"], values[1:2])
        assert caught.value.errno == errno.EMSGSIZE
        assert store.get(list("abcde")) == [b"1", None, values[2], None, b"5"]


def test_a_server_that_hangs_up_raises_no_signal(server):
    server("CONFIG", "SET", "proto-max-bulk-len", "1mb")
    run_python(f"""
        import signal, pytest
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        for _ in range(10):
            with pytest.raises(pagedkv.IoError):
                pagedkv.ValkeyStore({server.url()!r}).put(["a"], [bytes(2**24)])
    """)


def test_a_forked_child_has_its_own_connections(server):
    run_python(f"""
        import os
        store = pagedkv.ValkeyStore({server.url()!r})
        store.put(["parent", "child"], [b"parent", b"child"])
        child = os.fork()
        name = "parent" if child else "child"
        for _ in range(500):
            assert store.get([name]) == [name.encode()]
        if child:
            assert os.waitpid(child, 0)[1] == 0 and store.get([name]) == [b"parent"]
    """)


def test_sends_each_key_straight_to_its_node(cluster):
    keys = [*KEYS, "{a}1", "x{a}{b}", "{}a", "a{", "}a{b}", "é"]
    store = pagedkv.ValkeyStore(cluster.nodes[0].url())
    assert all(store.put(keys, [key.encode() for key in keys]))
    assert redirections(cluster, "MOVED") == 0
    assert all(cluster.owner(key)("GET", key) == key.encode() for key in keys)
    assert all(node("DBSIZE") > 10 for node in cluster.nodes)


@pytest.mark.parametrize(("prefix", "nodes"), [("app:", 3), ("{app}", 1), ("{", 3)])
def test_a_prefix_counts_for_a_keys_slot(cluster, prefix, nodes):
    keys = [*KEYS, "a}b", "{a}b"]
    store = pagedkv.ValkeyStore(url_of(cluster.nodes[0], prefix=prefix))
    assert all(store.put(keys, [key.encode() for key in keys]))
    assert redirections(cluster, "MOVED") == 0
    assert all(cluster.owner(prefix + k)("GET", prefix + k) == k.encode() for k in keys[-9:])
    assert sum(node("DBSIZE") > 0 for node in cluster.nodes) == nodes


def test_reaches_nodes_that_lack_the_host_name_that_the_cluster_prefers(cluster):
    for node in cluster.nodes:
        node("CONFIG", "SET", "cluster-preferred-endpoint-type", "hostname")
    try:
        assert {entry[2][0] for entry in cluster.nodes[0]("CLUSTER", "SLOTS")} == {b"?"}
        store = pagedkv.ValkeyStore(cluster.nodes[0].url())
        assert all(store.put(KEYS, VALUES))
        assert store.get(KEYS) == VALUES
    finally:
        for node in cluster.nodes:
            node("CONFIG", "SET", "cluster-preferred-endpoint-type", "ip")


def test_follows_a_slot_as_it_migrates(cluster):
    keys, values = ["{m}gone", "{m}stays", *KEYS], [b"1", b"2", *VALUES]
    store = pagedkv.ValkeyStore(cluster.nodes[0].url())
    store.put(keys, values)
    with cluster.migrating("{m}gone") as (_, target):
        assert store.get([*keys, "{m}gone"]) == [*values, b"1"]
        assert store.put(["{m}new"], [b"3"]) == [True]
        assert (redirections(cluster, "ASK"), redirections(cluster, "MOVED")) == (3, 0)
    for _ in range(2):
        assert store.get([*keys, "{m}new"]) == [*values, b"3"]
        assert redirections(cluster, "MOVED") == 3
    assert target("GET", "{m}new") == b"3"


def test_a_stopped_node_costs_only_its_own_keys(cluster):
    first = cluster.nodes[0]
    store = pagedkv.ValkeyStore(first.url())
    store.put(KEYS, VALUES)
    left = [None if cluster.owner(k) is first else v for k, v in zip(KEYS, VALUES, strict=True)]
    first.stop()
    try:
        assert store.get(KEYS) == left
        assert store.put(KEYS, VALUES) == [value is not None for value in left]
    finally:
        first.start()
    eventually(lambda: all(store.put(KEYS, VALUES)))
    assert store.get(KEYS) == VALUES


def test_finds_the_cluster_after_its_first_node_has_left_it(tmp_path):
    options = ["--cluster-enabled", "yes", "--cluster-preferred-endpoint-type", "unknown-endpoint"]
    with Server(tmp_path, *options) as leaver, Server(tmp_path, *options) as heir:
        slot = leaver("CLUSTER", "KEYSLOT", "a")
        leaver("CLUSTER", "ADDSLOTS", slot)
        heir("CLUSTER", "ADDSLOTSRANGE", 0, slot - 1, slot + 1, SLOTS - 1)
        leaver("CLUSTER", "MEET", "127.0.0.1", heir.port, heir.bus_port)
        store = pagedkv.ValkeyStore(leaver.url())
        eventually(lambda: store.get(["a"]) == [None] and store.put(["b"], [b"2"]))
        leaver("CLUSTER", "RESET", "SOFT")  # It stays up, without slots and without peers.
        heir("CLUSTER", "FORGET", leaver("CLUSTER", "MYID"))
        heir("CLUSTER", "ADDSLOTS", slot)
        eventually(lambda: store.put(["a"], [b"1"]), seconds=20)
        assert heir("GET", "a") == b"1"
