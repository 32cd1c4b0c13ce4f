"""A fetch that can't succeed says why, and an exchange outlives a stray message."""

import threading

import numpy as np
import pytest
import zmq

from chitu.kv_transfer.transports import HeadRead, KVExchange, KVSlice, TransferError, ZmqTransport
from chitu.protocol.messages import KVHandle
from chitu.utils.sockets import Sockets, port_of

REQUEST_ID, CONTENT = 7, np.arange(12, dtype=np.uint8)


@pytest.fixture(scope="module")
def sockets():
    return Sockets("unread, as the environment has a key")


@pytest.fixture
def exchange(sockets):
    exchange = KVExchange(sockets, "127.0.0.1", ZmqTransport(), {}, seconds=10)
    exchange.export(
        REQUEST_ID,
        CONTENT,
        [KVSlice("keys", 0, heads=1, start=0, count=3, entry_bytes=4, offset=0)],
    )
    return exchange


def fetch(exchange, source, state="keys"):
    into = np.zeros_like(CONTENT)
    kv_handle = KVHandle(REQUEST_ID, 3, [source])
    exchange.fetch(kv_handle, [HeadRead(state, 0, 0, into)], 0, threading.Event())
    return into.tolist()


def test_a_source_with_a_malformed_address(exchange):
    with pytest.raises(TransferError, match="not a host:1 can't be called"):
        fetch(exchange, ("not a host", 1))


def test_an_export_without_the_state(exchange):
    with pytest.raises(TransferError, match="the exported KV lacks values"):
        fetch(exchange, exchange.address, "values")


def test_a_manifest_of_another_version(exchange):
    exchange._exports[REQUEST_ID] = CONTENT, b"not a manifest"
    with pytest.raises(TransferError, match="different versions"):
        fetch(exchange, exchange.address)


def test_a_source_that_is_silent(sockets):
    hasty = KVExchange(sockets, "127.0.0.1", ZmqTransport(), {}, seconds=0.01)
    with (
        sockets.listen(zmq.ROUTER, "127.0.0.1", 0, "") as deaf,
        pytest.raises(TransferError, match="did not answer"),
    ):
        fetch(hasty, ("127.0.0.1", port_of(deaf)))


def test_a_stray_message_is_ignored(sockets, exchange):
    with sockets.call(zmq.DEALER, *exchange.address) as link:
        link.send(b"not a query")
        manifest = exchange._ask(
            link, "", REQUEST_ID, threading.Event(), None
        )  # it is answered in order
    assert [kv_slice.state for kv_slice in exchange._read_manifest(manifest).slices] == ["keys"]
