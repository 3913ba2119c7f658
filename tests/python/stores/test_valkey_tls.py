import errno
import shutil
import ssl
import subprocess

import pytest

import pagedkv
from binding import run_python
from valkey_servers import PASSWORD, Authority, Cluster, Server, eventually, impostor, url_of

KEYS = [f"key-{n}" for n in range(30)]
VALUES = [key.encode() for key in KEYS]


def refusal(url):
    with pytest.raises(pagedkv.IoError) as caught:
        pagedkv.ValkeyStore(url).put(["a"], [b"1"])
    assert PASSWORD not in repr(caught.value)
    return str(caught.value)


def with_tls(url, authority):
    url = url.replace("valkey://127.0.0.1", "valkeys://localhost")
    return f"{url}?ssl_ca_certs={authority.file}"


@pytest.mark.parametrize("protocol", ["TLSv1.2", "TLSv1.3"])
def test_stores_what_the_official_client_reads(tls_server, protocol):
    tls_server("CONFIG", "SET", "tls-protocols", protocol)
    url = url_of(tls_server, ssl_cert_reqs="required", ssl_check_hostname=True)
    store = pagedkv.ValkeyStore(url.replace("valkeys:", "rediss:"))
    assert store.put(["a"], [b"1"]) == [True]
    assert tls_server("GET", "a") == b"1"
    tls_server("CLIENT", "KILL", "TYPE", "normal")
    assert store.get(["a"]) == [b"1"]
    assert repr(store) == f"<pagedkv.ValkeyStore at valkeys://127.0.0.1:{tls_server.port}/0>"


@pytest.mark.parametrize(
    ("names", "good", "bad"),
    [
        ("DNS:localhost", "localhost", "127.0.0.1"),
        ("IP:127.0.0.1", "127.0.0.1", "localhost"),
        ("DNS:localhost,DNS:127.0.0.1,IP:127.0.0.2", "LOCALHOST", "127.0.0.1"),
    ],
)
def test_the_certificate_must_be_for_the_host(tmp_path, authority, names, good, bad):
    with Server(tmp_path, authority=authority, names=names) as server:
        assert f"its certificate is not for {bad}" in refusal(url_of(server, host=bad))
        assert b"cmdstat_set" not in server("INFO", "commandstats")
        assert pagedkv.ValkeyStore(url_of(server, host=good)).put(["a"], [b"1"]) == [True]


def test_trusts_the_systems_authorities_or_else_only_those_named(tls_server, tmp_path, monkeypatch):
    own, other = tls_server.authority.file, Authority(tmp_path).file
    by_default = url_of(tls_server, ssl_ca_certs=None)
    assert "its certificate is not trusted" in refusal(by_default)
    monkeypatch.setenv("SSL_CERT_FILE", own)
    assert pagedkv.ValkeyStore(by_default).get(["a"]) == [None]
    assert "its certificate is not trusted" in refusal(url_of(tls_server, ssl_ca_certs=other))
    monkeypatch.delenv("SSL_CERT_FILE")
    (folder := tmp_path / "trusted").mkdir()
    shutil.copy(own, folder)
    subprocess.run(["openssl", "rehash", folder], check=True)
    by_folder = url_of(tls_server, ssl_ca_certs=None, ssl_ca_path=folder)
    assert pagedkv.ValkeyStore(by_folder).get(["a"]) == [None]


@pytest.mark.parametrize("protocol", ["TLSv1.2", "TLSv1.3"])
def test_says_what_is_wrong_with_the_clients_certificate(tls_server, tmp_path, protocol):
    tls_server("CONFIG", "SET", "tls-protocols", protocol)
    without = url_of(tls_server, ssl_certfile=None, ssl_keyfile=None)
    assert "it requires a client certificate" in refusal(without)
    certificate, key = Authority(tmp_path).client
    foreign = url_of(tls_server, ssl_certfile=certificate, ssl_keyfile=key)
    assert "it refused the client certificate" in refusal(foreign)
    tls_server("CONFIG", "SET", "tls-auth-clients", "no")
    assert pagedkv.ValkeyStore(without).get(["a"]) == [None]


def test_loads_its_files_at_once_and_names_one_that_is_wrong(tls_server, tmp_path):
    certificate, key = tls_server.authority.client
    locked = tmp_path / "locked.pem"
    command = ["openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:hunter2"]
    with open(certificate, "rb") as first:
        locked.write_bytes(first.read() + subprocess.check_output(command))
    for options, message in [
        ({"ssl_ca_certs": tmp_path / "none"}, "CA certificates from .*none.*No such file"),
        ({"ssl_ca_certs": key}, "CA certificates from"),
        ({"ssl_ca_path": key}, "is not a directory"),
        ({"ssl_certfile": key}, "client's certificate from"),
        ({"ssl_keyfile": tls_server.authority.issue("DNS:a")[1]}, "client's key .*mismatch"),
        ({"ssl_keyfile": locked}, "client's key .*password"),
        ({"ssl_keyfile": locked, "ssl_password": "hunter22"}, "client's key .*password"),
    ]:
        with pytest.raises(pagedkv.InvalidArgument, match=message) as caught:
            pagedkv.ValkeyStore(url_of(tls_server, **options))
        assert "hunter2" not in repr(caught.value)
    url = url_of(tls_server, ssl_certfile=locked, ssl_keyfile=None, ssl_password="hunter2")
    assert pagedkv.ValkeyStore(url).get(["a"]) == [None]


def test_takes_up_a_renewed_certificate(tls_server, tmp_path):
    certificate, key = files = Authority(tmp_path).client
    store = pagedkv.ValkeyStore(url_of(tls_server, ssl_certfile=certificate, ssl_keyfile=key))
    with pytest.raises(pagedkv.IoError, match="refused the client certificate"):
        store.get(["a"])
    for new, old in zip(tls_server.authority.client, files, strict=True):
        shutil.copy(new, old)
    assert eventually(lambda: store.get(["a"]), seconds=20) == [None]


def test_says_when_only_one_side_speaks_tls(server, tls_server):
    assert "for a TLS port use valkeys://" in refusal(tls_server.url())
    assert "TLS" in refusal(with_tls(server.url("", ""), tls_server.authority) + "&timeout=0.2")


def test_the_deadline_holds_during_the_handshake(tls_server):
    store = pagedkv.ValkeyStore(url_of(tls_server, timeout=0.2))
    with tls_server.stalled(), pytest.raises(pagedkv.IoError) as caught:
        store.get(["a"])
    assert "no answer within 200 ms in the TLS handshake" in str(caught.value)
    assert caught.value.errno == errno.ETIMEDOUT
    assert eventually(lambda: store.get(["a"])) == [None]


def test_tells_the_server_its_host_name_but_no_address(authority):
    told = []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.issue("DNS:localhost,IP:127.0.0.1"))
    context.sni_callback = lambda _, name, __: told.append(name)

    def answer(connection, _):
        with context.wrap_socket(connection, server_side=True) as secure:
            while secure.recv(4096):
                secure.sendall(b":1\r\n")

    with impostor(answer) as url:
        by_name = with_tls(url, authority) + "&timeout=30"
        for each in (by_name, by_name.replace("localhost", "127.0.0.1")):
            assert pagedkv.ValkeyStore(each).contains(["a"]) == [True]
    assert told == ["localhost", None]


def test_a_child_leaves_its_parents_session_alone_and_a_hang_up_raises_no_signal(tls_server):
    tls_server("CONFIG", "SET", "proto-max-bulk-len", "1mb")
    tls_server("CONFIG", "RESETSTAT")
    url = url_of(tls_server)
    run_python(f"""
        import os, signal
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        store = pagedkv.ValkeyStore({url!r})
        store.put(["a"], [b"1"])
        for uses_it in (False, True):
            if (child := os.fork()) == 0:
                right = not uses_it or store.get(["a"]) == [b"1"]
                del store
                os._exit(0 if right else 1)
            assert os.waitpid(child, 0)[1] == 0 and store.get(["a"]) == [b"1"]
        assert store.put(["big", "b"], [bytes(2**23), b"2"]) == [False, True]
    """)
    # The parent, one child, two more after hang-ups (for the pipeline and the value), and this.
    assert b"total_connections_received:5\r" in tls_server("INFO", "stats")


def test_verifies_the_nodes_of_a_cluster_that_announces_addresses(tmp_path, authority, stack):
    cluster = Cluster(tmp_path, stack, authority=authority, names="DNS:localhost")
    url = url_of(cluster.nodes[0], host="localhost")
    assert all(pagedkv.ValkeyStore(url).put(KEYS, VALUES))  # Each has the URL's name.
    assert all(node("DBSIZE") > 0 for node in cluster.nodes)

    odd = cluster.nodes[1]
    certificate, key = authority.issue("DNS:odd.invalid")
    odd("CONFIG", "SET", "tls-cert-file", certificate, "tls-key-file", key)
    stored = pagedkv.ValkeyStore(url).contains(KEYS)
    assert stored.count(False) == odd("DBSIZE")
    with pytest.raises(pagedkv.IoError, match=r"not for 127\.0\.0\.1 or localhost"):
        pagedkv.ValkeyStore(url).get([KEYS[stored.index(False)]])

    odd("CONFIG", "SET", "cluster-announce-hostname", "odd.invalid")  # It is never looked up.
    eventually(lambda: pagedkv.ValkeyStore(url).get(KEYS) == VALUES)
