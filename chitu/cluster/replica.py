"""A worker: an engine that takes its requests from a router."""

import asyncio
import logging
import os
import signal
from contextlib import closing
from itertools import count

import uvloop
import zmq

from chitu.config.layout import places
from chitu.config.rules import worker_port
from chitu.config.schema import Config
from chitu.frontend.backend import EngineClient
from chitu.frontend.client import bring_up
from chitu.frontend.process import EngineProcess, follow
from chitu.protocol.messages import (
    WIRE_VERSION,
    Abort,
    Flush,
    Hello,
    Order,
    Output,
    Outputs,
    Ready,
    Stats,
    Submit,
    Welcome,
)
from chitu.utils.logs import setup_logging
from chitu.utils.processes import Watchdog
from chitu.utils.sockets import Link, Sockets, address, send

log = logging.getLogger(__name__)


def run_worker(config: Config, before: int = 0, others: int = 0) -> None:
    """Returns after a signal. `before` and `others` count other workers' ranks on this node."""
    cluster = config.dp_config
    host, port = cluster.scheduler_base_host, worker_port(cluster)
    setup_logging(f"worker {port}", config.serve.log_level)
    if places(config.infer, os.environ)[0].rank:
        follow(config)
        return
    sockets = Sockets(cluster.key_file)
    with (
        sockets.listen(zmq.PULL, host, port, "dp_config.scheduler_base_port") as orders,
        closing(EngineProcess(config, before, others)) as process,
    ):
        uvloop.run(_work(config, sockets, orders, process, address(host, port)))


async def _work(
    config: Config, sockets: Sockets, orders: zmq.Socket[bytes], process: EngineProcess, at: str
) -> None:
    loop = asyncio.get_running_loop()
    with closing(EngineClient(process, config.infer)) as engine:
        ready, _ = await bring_up(config, engine)
        worker = Worker(config, sockets, process, engine, ready)
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, worker.drain)
        with closing(Link(orders, Hello | Order, worker.obey)):
            log.info("waiting for a router at %s", at)
            ends = [asyncio.create_task(each.wait()) for each in (engine.failed, worker.drained)]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            worker.end_session()
        engine.check_alive()


class Session:
    """With one router. All that the engine holds for it is a lease, which its orders renew."""

    def __init__(self, hello: Hello, sockets: Sockets) -> None:
        self.id = hello.session
        self.tokens = sockets.call(zmq.PUSH, hello.host, hello.token_port)
        self.stats = sockets.call(zmq.PUSH, hello.host, hello.stats_port)
        self.tokens.linger = 500  # milliseconds, for the last tokens before a shutdown
        self.sent, self.received = count(), count()
        self.requests: set[int] = set()
        self.outputs: list[Output] = []  # of this step

    def receive(self, output: Output) -> None:
        self.outputs.append(output)
        if output.finish:
            self.requests.discard(output.id)


class Worker:
    def __init__(
        self,
        config: Config,
        sockets: Sockets,
        process: EngineProcess,
        engine: EngineClient,
        ready: Ready,
    ) -> None:
        self.drained = asyncio.Event()
        self._config, self._sockets, self._process = config, sockets, process
        self._engine, self._ready = engine, ready
        self._session: Session | None = None
        self._draining = False
        silent = "the router has been silent for dp_config.timeout"
        self._watchdog = Watchdog(config.dp_config.timeout, lambda: self.end_session(silent))
        engine.on_report = self._pass_on

    def obey(self, message: Hello | Order) -> None:
        session = self._session
        if self._engine.failure:
            return
        if isinstance(message, Hello):
            if not self._process.is_frozen and not (session and session.id > message.session):
                self._begin_session(message)
        elif session and message.session == session.id:
            if message.number == next(session.received):
                self._watchdog.heard()
                self._carry_out(session, message.command)
            else:
                self.end_session("an order was lost")

    def drain(self) -> None:
        """The first signal lets its requests finish, and the second leaves them to others."""
        seconds = (
            0
            if self._draining or not self._engine.outstanding
            else self._config.serve.drain_timeout
        )
        self._draining = True
        asyncio.get_running_loop().call_later(seconds, self.drained.set)
        self._tell_load()

    def end_session(self, fault: str = "") -> None:
        if session := self._session:
            if fault:
                log.warning("%s: dropping its %d requests", fault, len(session.requests))
            self._session = None
            self._watchdog.rest()
            self._engine.abort(list(session.requests))
            session.tokens.close()
            session.stats.close()

    def _begin_session(self, hello: Hello) -> None:
        self.end_session()
        self._session = session = Session(hello, self._sockets)
        self._watchdog.expect()
        about = (os.getpid(), self._config.dp_config.disaggregates, self._engine.slots, self._ready)
        send(session.tokens, Welcome(session.id, WIRE_VERSION, *about))

    def _carry_out(self, session: Session, command: Submit | Abort | Flush | None) -> None:
        match command:
            case Submit(requests):
                session.requests.update(request.id for request in requests)
                self._engine.submit(requests, session.receive)
            case Abort(ids):
                session.requests.difference_update(ids)
                self._engine.abort(ids)
            case Flush(owner):
                self._engine.flush(owner)
            case None if not self._process.is_frozen:
                self._tell_load()
                send(session.tokens, Outputs(session.id, next(session.sent), []))

    def _pass_on(self) -> None:
        if session := self._session:
            outputs, session.outputs = session.outputs, []
            if not self._engine.outstanding or any(output.finish for output in outputs):
                self._tell_load()
            if outputs:
                send(session.tokens, Outputs(session.id, next(session.sent), outputs))
        if self._draining and not self._engine.outstanding:
            self.drained.set()

    def _tell_load(self) -> None:
        if session := self._session:
            send(session.stats, Stats(session.id, self._engine.load, self._draining))
