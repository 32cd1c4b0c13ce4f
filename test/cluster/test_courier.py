"""A fetch that can't succeed says why, and a courier outlives a stray message."""

import threading

import numpy as np
import pytest
import zmq

from chitu.kv_transfer.connector import KVConnector, KVSlice, Need
from chitu.kv_transfer.transports import InBand, TransferError
from chitu.protocol.messages import KVHandle
from chitu.utils.sockets import Sockets, port_of

TICKET, CONTENT = 7, np.arange(12, dtype=np.uint8)


@pytest.fixture(scope="module")
def sockets():
    return Sockets("unread, as the environment has a key")


@pytest.fixture
def courier(sockets):
    courier = KVConnector(sockets, "127.0.0.1", InBand(), {}, seconds=10)
    courier.keep(
        TICKET, CONTENT, [KVSlice("keys", 0, heads=1, start=0, count=3, entry=4, offset=0)]
    )
    return courier


def fetch(courier, holder, state="keys"):
    into = np.zeros_like(CONTENT)
    kv_handle = KVHandle(TICKET, 3, [holder])
    courier.fetch(kv_handle, [Need(state, 0, 0, into)], 0, threading.Event())
    return into.tolist()


def test_a_holder_with_a_malformed_address(courier):
    with pytest.raises(TransferError, match="not a host:1 can't be called"):
        fetch(courier, ("not a host", 1))


def test_a_parcel_without_the_state(courier):
    with pytest.raises(TransferError, match="the parcel lacks values"):
        fetch(courier, courier.address, "values")


def test_a_label_of_another_version(courier):
    courier._parcels[TICKET] = CONTENT, b"not a label"
    with pytest.raises(TransferError, match="different versions"):
        fetch(courier, courier.address)


def test_a_holder_that_is_silent(sockets):
    hasty = KVConnector(sockets, "127.0.0.1", InBand(), {}, seconds=0.01)
    with (
        sockets.listen(zmq.ROUTER, "127.0.0.1", 0, "") as deaf,
        pytest.raises(TransferError, match="did not answer"),
    ):
        fetch(hasty, ("127.0.0.1", port_of(deaf)))


def test_a_stray_message_is_passed_over(sockets, courier):
    with sockets.call(zmq.DEALER, *courier.address) as link:
        link.send(b"not a question")
        label = courier._ask(link, "", TICKET, threading.Event(), None)  # it is answered in order
    assert [box.state for box in courier._read_label(label).boxes] == ["keys"]
