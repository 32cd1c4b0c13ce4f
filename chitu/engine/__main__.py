"""A rank's process. A launcher starts it: see chitu/protocol/messages.py."""

import gc
import logging
import signal
import sys
import time
from typing import TYPE_CHECKING, NoReturn

from chitu.config.layout import Layout
from chitu.config.rules import worker_port
from chitu.engine.core import Link, ProgressLog
from chitu.engine.executor import SILENCE, ParentPipe
from chitu.engine.garbage import collect_if_due, defer_full_collections, resume_collections
from chitu.errors import ChituError, PeerLostError
from chitu.protocol.messages import Abort, Fits, Flush, Report, Submit, Vocabulary
from chitu.utils.logs import setup_logging
from chitu.utils.machine import keep_one_heap

if TYPE_CHECKING:
    from chitu.engine.core import Engine

log = logging.getLogger("chitu.engine")


def run_rank(lifeline: ParentPipe) -> NoReturn:
    gc.disable()  # what start-up makes lives for good, and scanning it costs a third of a second
    from chitu.engine.core import follow  # slow: the lifeline must be watching by now
    from chitu.engine.startup import start_engine, start_follower
    from chitu.runner.profiler import Trace

    config, place = lifeline.orders.config, lifeline.orders.place
    trace = Trace(config.debug, place.rank) if config.debug.trace_dir else None
    if place.rank:
        crew, run = start_follower(config, place, lifeline.watch)
        resume_collections()  # it keeps no queue and no prefix tree, so they are quick
        follow(crew, trace.of(run) if trace else run)
    link = Link(sys.argv[1])

    def vocabulary() -> Vocabulary:
        command = link.receive()
        assert isinstance(command, Vocabulary)
        return command

    engine, ready = start_engine(
        config, lambda: link.send(Fits()), vocabulary, place, lifeline.watch
    )
    if trace:
        engine.report_to(trace)
    defer_full_collections()
    link.send(ready)
    serve(engine, link, ProgressLog(config.metrics))


def serve(engine: "Engine", link: Link, progress: ProgressLog) -> NoReturn:
    scheduler = engine.scheduler
    while True:
        for command in link.commands(wait=engine.pause):
            match command:
                case Submit(requests):
                    for request in requests:
                        scheduler.add(request, time.monotonic())
                case Abort(ids):
                    for request_id in ids:
                        scheduler.remove(request_id)
                case Flush(owner):
                    scheduler.flush_cache(owner)
        outputs = engine.advance()
        load = scheduler.load()
        link.send(Report(outputs, load))
        if engine.has_stepped:
            progress.note(load, engine.phases.seconds)
        if scheduler.idle:
            collect_if_due()


def main() -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):  # these reach the launcher too, and it decides
        signal.signal(number, signal.SIG_IGN)
    keep_one_heap()
    lifeline = ParentPipe()
    config, place = lifeline.orders.config, lifeline.orders.place
    name = f"rank {place.rank}" if Layout.of(config.infer).world > 1 else "engine"
    repeats = place.local_rank and config.serve.log_level != "debug"  # what the first one says
    worker = f"worker {worker_port(config.dp_config)}, " if config.dp_config.enabled else ""
    setup_logging(worker + name, "error" if repeats else config.serve.log_level)
    try:
        run_rank(lifeline)
    except PeerLostError as error:
        time.sleep(SILENCE + 2)  # for the watch to end this process with the real cause
        lifeline.end(f"{name}: {error}")
    except ChituError as error:
        lifeline.end(f"{name}: {error}" if place.rank else str(error))
    except Exception as error:
        log.exception("failed")
        lifeline.end(f"{name} failed: {error!r}")


if __name__ == "__main__":
    main()
