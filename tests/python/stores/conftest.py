import os
from contextlib import ExitStack

import pytest

import pagedkv
from valkey_servers import Authority, Cluster, Server


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def formed_cluster(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("cluster"), stack)


@pytest.fixture
def cluster(formed_cluster):
    formed_cluster.settle()
    for node in formed_cluster.nodes:
        node("FLUSHALL")
        node("CONFIG", "RESETSTAT")
    return formed_cluster


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    try:
        pagedkv.ValkeyStore("valkeys://localhost")
    except pagedkv.InvalidArgument as error:
        if "needs OpenSSL" not in str(error) or os.environ.get("CI"):
            raise
        pytest.skip("needs a build with OpenSSL")
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
def tls_server(tmp_path, authority):
    with Server(tmp_path, authority=authority) as started:
        yield started


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened
