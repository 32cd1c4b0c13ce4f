"""An engine's process. Its front starts it: see chitu/protocol/messages.py."""

import gc
import logging
import os
import signal
import sys
import time
from typing import NoReturn

import msgspec

from chitu.config.schema import Config
from chitu.engine.garbage import collect_if_due, defer_full_collections
from chitu.engine.link import Link
from chitu.engine.progress import ProgressLog
from chitu.errors import ChituError
from chitu.logs import setup_logging
from chitu.protocol.messages import Abort, Failed, Fits, Flush, Report, Submit, Vocabulary

log = logging.getLogger("chitu.engine")


def serve(config: Config, link: Link) -> NoReturn:
    def vocabulary() -> Vocabulary:
        command = link.receive()
        assert isinstance(command, Vocabulary)
        return command

    gc.disable()  # what start-up makes lives for good, and scanning it costs a third of a second
    from chitu.engine.startup import start_engine  # slow: the link must be watching by now

    engine, ready = start_engine(config, lambda: link.send(Fits()), vocabulary)
    defer_full_collections()
    link.send(ready)

    scheduler, progress = engine.scheduler, ProgressLog(config.metrics.log_interval)
    while True:
        for command in link.commands(wait=scheduler.idle):
            match command:
                case Submit(requests):
                    for request in requests:
                        scheduler.add(request, time.monotonic())
                case Abort(ids):
                    for request_id in ids:
                        scheduler.remove(request_id)
                case Flush():
                    scheduler.flush_cache()
        began = time.monotonic()
        outputs = engine.advance()
        load = scheduler.load()
        link.send(Report(outputs, load))
        progress.note(load, time.monotonic() - began)
        if scheduler.idle:
            collect_if_due()


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the front too, and it decides
    config = msgspec.json.decode(sys.stdin.buffer.readline(), type=Config)
    setup_logging("engine", config.serve.log_level)
    link = Link(sys.argv[1])
    try:
        serve(config, link)
    except ChituError as error:
        link.send(Failed(str(error)))
    except Exception as error:
        log.exception("the engine failed")
        link.send(Failed(f"the engine failed: {error!r}"))
    link.close()
    os._exit(1)  # without waiting for a runner thread


if __name__ == "__main__":
    main()
