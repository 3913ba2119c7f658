"""Real Valkey or Redis servers on loopback."""

import re
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")
PASSWORD = "s3cret-w0rd"
SLOTS = 16384


def eventually(condition, seconds=60):
    """Waits for something that must come about, such as a reconnection."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(OSError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, "it did not come about"
        time.sleep(0.02)


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


class Authority:
    """A private CA, whose files lie in `folder`."""

    def __init__(self, folder):
        if shutil.which("openssl") is None:
            pytest.skip("needs openssl on PATH")
        self._folder, self._count = Path(tempfile.mkdtemp(dir=folder)), 0
        self.file, self._key = self._make("-addext", "keyUsage=critical,keyCertSign")
        self.client = self.issue("DNS:client.invalid")

    def _make(self, *options):
        self._count += 1
        files = [str(self._folder / f"{self._count}.{suffix}") for suffix in ("crt", "key")]
        command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-days", "2"]
        command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-out", files[0], "-keyout", files[1]]
        command += ["-subj", f"/CN={self._folder.name} {self._count}", *options]
        subprocess.run(command, check=True, capture_output=True)
        return files

    def issue(self, names):
        """The files of a certificate and its key, for names such as "DNS:a,IP:127.0.0.1"."""
        options = ["-CA", self.file, "-CAkey", self._key, "-addext", f"subjectAltName={names}"]
        return self._make(*options, "-addext", "basicConstraints=critical,CA:FALSE")

    def options(self):
        """What a client passes, by the names that valkey-py and a store's URL both use."""
        certificate, key = self.client
        return {"ssl_ca_certs": self.file, "ssl_certfile": certificate, "ssl_keyfile": key}


def url_of(*servers, host="127.0.0.1", **options):
    """With all that the servers need, and a generous timeout. None leaves an option out."""
    authority = servers[0].authority
    options = {"timeout": 30, **(authority.options() if authority else {}), **options}
    query = urlencode({name: value for name, value in options.items() if value is not None})
    hosts = ",".join(f"{host}:{server.port}" for server in servers)
    return f"{'valkeys' if authority else 'valkey'}://:{PASSWORD}@{hosts}?{query}"


class Server:
    """With an `authority` it speaks only TLS, under `names`, and wants a client's certificate."""

    def __init__(self, folder, *options, authority=None, names="IP:127.0.0.1,DNS:localhost"):
        if PROGRAM is None:
            pytest.skip("needs valkey-server on PATH, which scripts/test installs")
        self._valkey = pytest.importorskip("valkey")
        self.authority = authority
        self.port, self.bus_port = free_ports(2)
        settings = {"bind": "127.0.0.1", "port": self.port, "cluster-port": self.bus_port}
        settings |= {"requirepass": PASSWORD, "masterauth": PASSWORD, "save": "", "dir": folder}
        settings |= {"cluster-config-file": f"{self.port}.conf", "logfile": f"{self.port}.log"}
        settings |= {"dbfilename": f"{self.port}.rdb", "repl-diskless-sync-delay": 0}
        if authority:
            certificate, key = authority.issue(names)
            settings |= {"port": 0, "tls-port": self.port, "tls-ca-cert-file": authority.file}
            settings |= {"tls-cert-file": certificate, "tls-key-file": key}
            settings |= {"tls-replication": "yes", "tls-cluster": "yes"}
        words = (word for name, value in settings.items() for word in (f"--{name}", str(value)))
        self._command = [PROGRAM, *words, *options]
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def url(self, tail="?timeout=30", credentials=f":{PASSWORD}@"):
        """Without TLS. `url_of` has that."""
        return f"valkey://{credentials}127.0.0.1:{self.port}{tail}"

    def __call__(self, *words, database=0):
        """Runs a command through the official client, and returns the reply as it came."""
        tls = {"ssl": True, **self.authority.options()} if self.authority else {}
        with self._valkey.Valkey("127.0.0.1", self.port, database, PASSWORD, **tls) as client:
            client.response_callbacks.clear()
            return client.execute_command(*words)

    def catch_up_with(self, primary):
        """Waits until this replica has all that was written to `primary` so far."""

        def offset(server):
            text = server("INFO", "replication").decode()
            linked = server is primary or "master_link_status:up" in text
            return int(re.search(r"master_repl_offset:(\d+)", text)[1]) if linked else -1

        wanted = offset(primary)
        eventually(lambda: offset(self) >= wanted)

    def start(self, *options):
        self._process = subprocess.Popen([*self._command, *options])

        def listens():
            assert self._process.poll() is None, "the server ended; see its log"
            socket.create_connection(("127.0.0.1", self.port)).close()
            return True

        eventually(listens)

    def stop(self):
        self._process.kill()
        self._process.wait()

    @contextmanager
    def stalled(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)


class Replicated:
    """A primary and its replica, without cluster mode. `stack` stops them."""

    def __init__(self, folder, stack, *options, authority=None):
        self.primary, self.replica = self._servers = [
            stack.enter_context(Server(folder, *options, authority=authority)) for _ in range(2)
        ]
        self.replica("REPLICAOF", "127.0.0.1", self.primary.port)
        self.replica.catch_up_with(self.primary)

    def url(self, **options):
        return url_of(*self._servers, **options)

    def fail_over(self):
        """Kills the primary and promotes the replica, which has all that was written before."""
        self.replica.catch_up_with(self.primary)
        self.primary.stop()
        self.replica("REPLICAOF", "NO", "ONE")
        self.primary, self.replica = self.replica, self.primary

    def rejoin(self):
        """Starts the killed server again, as the replica."""
        self.replica.start("--replicaof", "127.0.0.1", str(self.primary.port))
        self.replica.catch_up_with(self.primary)


class Cluster:
    """Three nodes, each with a third of the slots."""

    def __init__(self, folder, stack, **tls):
        options = ["--cluster-enabled", "yes", "--cluster-require-full-coverage", "no"]
        self.nodes = [stack.enter_context(Server(folder, *options, **tls)) for _ in range(3)]
        self._owners = [self.nodes[slot * 3 // SLOTS] for slot in range(SLOTS)]
        for epoch, node in enumerate(self.nodes, 1):
            slots = [slot for slot, owner in enumerate(self._owners) if owner is node]
            node("CLUSTER", "ADDSLOTSRANGE", slots[0], slots[-1])
            node("CLUSTER", "SET-CONFIG-EPOCH", epoch)
        for node, other in zip(self.nodes, self.nodes[1:] + self.nodes[:1], strict=True):
            node("CLUSTER", "MEET", "127.0.0.1", other.port, other.bus_port)
        self.settle()

    def settle(self):
        wanted = (b"cluster_state:ok", b"cluster_slots_ok:%d" % SLOTS)
        eventually(lambda: all(w in node("CLUSTER", "INFO") for node in self.nodes for w in wanted))

    def slot(self, key):
        return self.nodes[0]("CLUSTER", "KEYSLOT", key)

    def owner(self, key):
        return self._owners[self.slot(key)]

    @contextmanager
    def migrating(self, key):
        """Moves the slot of `key` to another node. Inside, only `key` itself has gone over."""
        slot, source = self.slot(key), self.owner(key)
        target = self.nodes[self.nodes.index(source) - 1]
        source_id, target_id = source("CLUSTER", "MYID"), target("CLUSTER", "MYID")

        def move(keys):
            source(
                "MIGRATE", "127.0.0.1", target.port, "", 0, 30000, "AUTH", PASSWORD, "KEYS", *keys
            )

        target("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        move([key])
        yield source, target
        if rest := source("CLUSTER", "GETKEYSINSLOT", slot, 1000):
            move(rest)
        for node in (target, *self.nodes):
            node("CLUSTER", "SETSLOT", slot, "NODE", target_id)
        self._owners[slot] = target


@contextmanager
def impostor(answer):
    """A server on loopback that lets `answer(connection, port)` deal with each client in turn."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

        def serve():
            with suppress(OSError):
                while True:
                    with listener.accept()[0] as connection, suppress(OSError):
                        answer(connection, port)

        threading.Thread(target=serve, daemon=True).start()
        yield f"valkey://127.0.0.1:{port}"
        listener.shutdown(socket.SHUT_RDWR)
