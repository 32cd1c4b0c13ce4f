"""A Prometheus server as a child process. Whatever befalls it is a warning: serving goes on."""

import logging
import shutil
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Generator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from chitu.config.schema import Config
from chitu.server.preflight import local_url
from chitu.server.prometheus_config import scrape_config, write_secret, write_unless_users

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 5.0

# The shell becomes Prometheus, and leaves a watcher on its standard input. That pipe closes when
# this process ends, however it does; the watcher then removes the key and stops the pair.
_GUARD = """
exec 3<&0
(read -r _ <&3; rm -f "$1"; kill 0) 2>/dev/null &
shift
exec "$@"
"""


@contextmanager
def run_prometheus(config: Config, url: str) -> Generator[None, None, None]:
    """Has the server at `url` scraped while the block lasts, if the config gives a port."""
    with ExitStack() as stack:
        if (port := config.metrics.prometheus_listening_port) is not None:
            try:
                stack.enter_context(closing(_start(config, port, url)))
            except OSError as error:
                logger.warning("Prometheus was not started: %s. GET /metrics still works.", error)
        yield


def _start(config: Config, port: int, url: str) -> "_Child":
    serve, metrics = config.serve, config.metrics
    program = shutil.which("prometheus")
    if not program:
        raise FileNotFoundError("there is no `prometheus` on PATH (apt install prometheus)")
    key = serve.api_keys[0].key if serve.requires_key else None
    # Prometheus asks for no key, so it must not show the network what the server keeps behind one.
    address, own_url = _free_address("127.0.0.1" if key else serve.host, port)

    data = Path(metrics.prometheus_data_dir).expanduser().absolute()
    data.mkdir(parents=True, exist_ok=True)
    key_file = data / f"api_key_{urlsplit(url).port}"
    config_file = Path(metrics.prometheus_config_file).expanduser()
    text = scrape_config(url, metrics.prometheus_scrape_interval, key_file if key else None)
    if not write_unless_users(config_file, text):
        logger.info("Prometheus takes %s as it is, since chitu did not write it.", config_file)
    if key:
        write_secret(key_file, key)

    options = {
        "config.file": config_file,
        "storage.tsdb.path": data,
        "web.listen-address": address,
        "log.level": "error",
    }
    logger.info("Starting Prometheus at %s", own_url)
    return _Child([program, *(f"--{name}={value}" for name, value in options.items())], key_file)


def _free_address(host: str, port: int) -> tuple[str, str]:
    """Where to listen, and its URL. Trying it here finds a clash at once, and resolves port 0."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as trial:
        host, port = trial.getsockname()[:2]
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}", local_url(trial)


class _Child:
    def __init__(self, command: list[str], key_file: Path) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "prometheus-guard", key_file, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,  # bounds `kill 0`, and lets it go on scraping after a Ctrl-C
        )
        threading.Thread(target=self._report_early_exit, daemon=True).start()

    def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._process.kill()

    def _report_early_exit(self) -> None:
        assert self._process.stdin and self._process.stderr
        with self._process.stderr as lines:
            last_words = "".join(deque(lines, maxlen=3)).strip()
        status = self._process.wait()
        if not self._process.stdin.closed:
            logger.warning("Prometheus ended with status %d. %s", status, last_words)
