"""What a router and its workers say to each other.

    router → the worker's port      Hello, which begins a session; then Orders, at least one a beat
    worker → router.token_port      Welcome; then Outputs, at least one for each beat
    worker → router.stats_port      Stats

Orders and Outputs are numbered. Silence, or a gap, ends the session on either side: the worker
drops all that it holds, and the router takes its requests elsewhere.
"""

from msgspec import Struct

from chitu.protocol.messages import Abort, Flush, Load, Output, Ready, Submit

WIRE_VERSION = 2  # of these, and of parcels. Hello and Welcome must stay readable by every version


class Hello(Struct, frozen=True, tag=True):
    session: int  # later ones are greater
    host: str  # the router's, as this worker reaches it
    token_port: int
    stats_port: int


class Order(Struct, frozen=True, tag=True):
    session: int
    number: int
    command: Submit | Abort | Flush | None  # None is a beat


class Welcome(Struct, frozen=True, tag=True):
    session: int
    wire_version: int
    pid: int
    disaggregates: bool
    seats: int
    ready: Ready


class Outputs(Struct, frozen=True, tag=True):
    session: int
    number: int
    outputs: list[Output]


class Stats(Struct, frozen=True):
    session: int
    load: Load
    draining: bool
