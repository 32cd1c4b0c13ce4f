"""A cluster's worker: an engine that takes its requests from a router.

A supervisor runs this module as a program, and `chitu serve` calls `run_worker`.
"""

import asyncio
import logging
import os
from contextlib import closing
from itertools import count

import uvloop
import zmq

from chitu.cluster.launch import WorkerArgs
from chitu.config.rules import worker_port
from chitu.config.schema import Config
from chitu.frontend.backend import EngineClient, Watchdog
from chitu.frontend.client import handshake
from chitu.frontend.process import EngineProcess, is_headless, run_headless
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
from chitu.utils.async_socket import AsyncSocket
from chitu.utils.processes import STOP_SIGNALS, attach_to_parent, run_command, setup_logging
from chitu.utils.sockets import Sockets, address, send

log = logging.getLogger("chitu.cluster.worker")  # __name__ may be __main__


def run_worker(config: Config, ranks_before: int = 0, other_ranks: int = 0) -> None:
    """Returns after a signal. The counts are those of RankLauncher."""
    cluster = config.dp_config
    host, port = cluster.scheduler_base_host, worker_port(cluster)
    setup_logging(f"worker {port}", config.serve.log_level)
    if is_headless(config):
        run_headless(config)
        return
    sockets = Sockets(cluster.key_file)
    with (
        sockets.listen(zmq.PULL, host, port, "dp_config.scheduler_base_port") as commands,
        closing(EngineProcess(config, ranks_before, other_ranks)) as process,
    ):
        uvloop.run(_serve(config, sockets, commands, process, address(host, port)))


async def _serve(
    config: Config,
    sockets: Sockets,
    commands: zmq.Socket[bytes],
    process: EngineProcess,
    endpoint: str,
) -> None:
    loop = asyncio.get_running_loop()
    with closing(EngineClient(process, config.infer)) as engine:
        ready, _ = await handshake(config, engine)
        worker = _WorkerService(config, sockets, process, engine, ready)
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, worker.drain)
        with closing(AsyncSocket(commands, Hello | Order, worker.on_message)):
            log.info("waiting for a router at %s", endpoint)
            ends = [asyncio.create_task(each.wait()) for each in (engine.failed, worker.drained)]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            worker.end_session()
        engine.check_alive()


class _Session:
    """A connection with one router. Its requests are aborted if that router falls silent."""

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


class _WorkerService:
    """Passes a router's commands to the engine, and the engine's outputs back."""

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
        self._session: _Session | None = None
        self._draining = False
        silent = "the router has been silent for dp_config.timeout"
        self._watchdog = Watchdog(config.dp_config.timeout, lambda: self.end_session(silent))
        engine.on_report = self._send_outputs

    def on_message(self, message: Hello | Order) -> None:
        session = self._session
        if self._engine.failure:
            return
        if isinstance(message, Hello):
            if not self._process.is_suspended and not (session and session.id > message.session):
                self._begin_session(message)
        elif session and message.session == session.id:
            if message.number == next(session.received):
                self._watchdog.feed()
                self._execute(session, message.command)
            else:
                self.end_session("a command was lost")

    def drain(self) -> None:
        """The first signal lets its requests finish, and the second leaves them to others."""
        waits = self._engine.outstanding and not self._draining
        seconds = self._config.serve.drain_timeout if waits else 0
        self._draining = True
        asyncio.get_running_loop().call_later(seconds, self.drained.set)
        self._send_stats()

    def end_session(self, error: str = "") -> None:
        if session := self._session:
            if error:
                log.warning("%s: dropping its %d requests", error, len(session.requests))
            self._session = None
            self._watchdog.disarm()
            self._engine.abort(list(session.requests))
            session.tokens.close()
            session.stats.close()

    def _begin_session(self, hello: Hello) -> None:
        self.end_session()
        self._session = session = _Session(hello, self._sockets)
        self._watchdog.arm()
        about = (os.getpid(), self._config.dp_config.disaggregates, self._engine.slots, self._ready)
        send(session.tokens, Welcome(session.id, WIRE_VERSION, *about))

    def _execute(self, session: _Session, command: Submit | Abort | Flush | None) -> None:
        match command:
            case Submit(requests):
                session.requests.update(request.id for request in requests)
                self._engine.submit(requests, session.receive)
            case Abort(ids):
                session.requests.difference_update(ids)
                self._engine.abort(ids)
            case Flush(owner):
                self._engine.flush(owner)
            case None if not self._process.is_suspended:  # a heartbeat
                self._send_stats()
                send(session.tokens, Outputs(session.id, next(session.sent), []))

    def _send_outputs(self) -> None:
        if session := self._session:
            outputs, session.outputs = session.outputs, []
            if not self._engine.outstanding or any(output.finish for output in outputs):
                self._send_stats()
            if outputs:
                send(session.tokens, Outputs(session.id, next(session.sent), outputs))
        if self._draining and not self._engine.outstanding:
            self.drained.set()

    def _send_stats(self) -> None:
        if session := self._session:
            send(session.stats, Stats(session.id, self._engine.load, self._draining))


def _main(_: list[str]) -> None:
    args = attach_to_parent(WorkerArgs)
    run_worker(args.config, args.ranks_before, args.other_ranks)


if __name__ == "__main__":
    run_command(_main, [], serves=True)
