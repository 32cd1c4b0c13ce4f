"""Runs a file of requests through the server's routes, with no port and no storage folder."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import uvloop
from tqdm import tqdm

from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.frontend.backend import EngineClient
from chitu.frontend.client import Client
from chitu.frontend.process import EngineProcess
from chitu.protocol.messages import ANONYMOUS
from chitu.server.app import create_app
from chitu.server.batches.caller import Caller
from chitu.server.batches.input_file import UnfitFileError, count_requests
from chitu.server.batches.lines import ENDPOINTS, Line, read_lines
from chitu.server.batches.output_file import OutputFile, result_id
from chitu.server.batches.worker import checkpoint_name


def run_file(config: Config, source: Path, target: Path) -> tuple[int, int]:
    """How many requests there are, and how many failed. Both files are checked before loading."""
    model = f"{checkpoint_name(config)} {config.quant}"

    def lines() -> Iterator[tuple[str, Line]]:
        for line in read_lines(source, ENDPOINTS, config.serve.max_body_bytes):
            yield result_id(line, model), line

    if not source.is_file():
        raise ChituError(f"there is no file {source}")
    try:
        count_requests(source, config.serve.max_body_bytes, most=sys.maxsize)
        ids = dict.fromkeys(id_ for id_, _ in lines())
        with closing(OutputFile(target, ids)) as output:
            if len(output.answered) < len(ids):
                with closing(EngineProcess(config)) as process:
                    waiting = (each for each in lines() if each[0] not in output.answered)
                    uvloop.run(_run(config, process, waiting, output, len(ids)))
            output.sort(ids)
    except UnfitFileError as error:
        raise ChituError(f"{source}: {error}") from None
    except OSError as error:
        raise ChituError(f"cannot use {error.filename or target}: {error.strerror}") from None
    return len(ids), len(ids) - len(output.answered)


async def _run(
    config: Config,
    process: EngineProcess,
    waiting: Iterator[tuple[str, Line]],
    output: OutputFile,
    total: int,
) -> None:
    app = create_app(config)
    app.state.client = client = await Client.connect(config, EngineClient(process, config.infer))
    caller = Caller(app, client.engine, config)
    interval = 0.1 if sys.stderr.isatty() else 10  # seconds. A log keeps every update
    progress = tqdm(total=total, initial=len(output.answered), unit="req", mininterval=interval)

    async def work() -> None:
        for id_, line in waiting:
            output.add(id_, await caller.run(line, ANONYMOUS))
            progress.update()

    with closing(client), closing(client.engine), progress:
        # Twice the places, so that a request is ready whenever one comes free.
        await asyncio.gather(*(work() for _ in range(2 * client.engine.slots)))
