import os
import signal
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from support.server import Server, has_ended, wait_until

pytestmark = pytest.mark.slow

ENDLESS = {"max_tokens": 10000, "ignore_eos": True}


@pytest.fixture
def scratch():
    """A TMPDIR short enough to hold the engine's socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def assert_one_error(server, *words):
    assert server.exit_status() == 1
    [line] = [line for line in server.log.splitlines() if line.startswith("error: ")]
    assert all(word in line for word in words) and "Traceback" not in server.log


def test_metrics_and_models(tiny):
    wait_until(tiny.is_idle)
    names = ("prompt_tokens_total", "generated_tokens_total")
    before = [tiny.metric(name) for name in names]
    tiny.complete([3, 4, 5], max_tokens=7, ignore_eos=True)
    assert [tiny.metric(name) for name in names] == [before[0] + 3, before[1] + 7]
    assert tiny.metric("total_task_evictions_total") == 0
    assert tiny.samples()["chitu_build_info"].labels.keys() == {"device", "isa", "attention"}
    assert [model.max_model_len for model in tiny.openai.models.list()] == [16384]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(signal.SIGKILL, "killed by signal 9"), (signal.SIGSTOP, "infer.watchdog_timeout")],
)
def test_a_dead_or_stuck_engine_fails_every_request_and_the_server(checkpoint, fault, cause):
    with Server(checkpoint, "infer.watchdog_timeout=2") as server, ThreadPoolExecutor() as pool:
        engine = server.ready().engine
        stream = server.complete("Hi", stream=True, **ENDLESS)
        whole = pool.submit(server.complete, "Hi", **ENDLESS)
        wait_until(lambda: server.metric("running_requests") == 2)
        engine.send_signal(fault)

        with pytest.raises(openai.APIError, match=cause):
            list(stream)
        assert server.health() == 503
        with pytest.raises(openai.InternalServerError, match=cause):
            whole.result()
        assert_one_error(server, cause)
        assert has_ended(engine)


def test_clients_that_give_up_do_not_hide_a_stuck_engine(checkpoint):
    with Server(checkpoint, "infer.watchdog_timeout=1") as server:
        server.ready().engine.suspend()
        server.complete("Hi", stream=True).close()
        assert_one_error(server, "infer.watchdog_timeout")


def test_health_finds_an_engine_that_hangs_while_idle(checkpoint):
    with Server(checkpoint, "infer.watchdog_timeout=1") as server:
        server.ready().engine.suspend()
        wait_until(lambda: server.health() != 200)
        assert_one_error(server, "infer.watchdog_timeout")


@pytest.mark.parametrize("moment", ["loading", "decoding"])
def test_killing_the_launcher_leaves_nothing_behind(checkpoint, scratch, moment):
    with Server(checkpoint, env={"TMPDIR": str(scratch)}) as server:
        engine = server.engine
        wait_until(server.health)
        if moment == "decoding":
            stream = server.ready().complete("Hi", stream=True, **ENDLESS)
            next(stream)
        server.process.kill()
        wait_until(lambda: has_ended(engine))
        assert server.health() is None
        assert not list(scratch.glob("chitu-*"))


def test_sigterm_lets_a_stream_finish(checkpoint):
    with Server(checkpoint) as server:
        engine = server.ready().engine
        engine.suspend()  # so that the stream is sure to be unfinished
        stream = server.complete("Hi", stream=True, max_tokens=50, ignore_eos=True)
        server.process.terminate()
        wait_until(lambda: server.health() == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            server.complete("Hi")
        assert server.http.get("/metrics").status_code == 200
        engine.resume()
        assert len(list(stream)) == 50
        assert server.exit_status() == 0
        assert has_ended(engine)


def test_the_drain_has_a_deadline(checkpoint):
    with Server(checkpoint, "serve.drain_timeout=0.2") as server:
        engine = server.ready().engine
        engine.suspend()
        stream = server.complete("Hi", stream=True)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)
        engine.resume()
        assert server.exit_status() == 0
        assert has_ended(engine) and "Traceback" not in server.log


def test_from_a_read_only_folder_with_a_long_tmpdir_until_two_ctrl_cs(checkpoint, tmp_path):
    folder, long = tmp_path / "read only", tmp_path / ("long" * 30)
    folder.mkdir(mode=0o555)
    long.mkdir()
    with Server(checkpoint, cwd=folder, env={"TMPDIR": str(long)}) as server:
        engine = server.engine
        engine.suspend()  # so that it is sure to be loading
        assert wait_until(server.health) == 503
        with pytest.raises(openai.InternalServerError, match="still loading"):
            server.complete("Hi")
        [address] = {Path(s.laddr) for s in engine.parent().net_connections("unix") if s.laddr}
        assert address.parent.stat().st_mode & 0o777 == 0o700
        engine.resume()

        stream = server.ready().complete("Hi", stream=True, **ENDLESS)
        os.killpg(server.process.pid, signal.SIGINT)
        wait_until(lambda: "Stopping" in server.log)
        os.killpg(server.process.pid, signal.SIGINT)
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)
        assert server.exit_status() == 0
        assert has_ended(engine) and "Traceback" not in server.log
        assert not address.parent.exists() and not list(folder.iterdir())


def test_a_port_in_use(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Server(checkpoint, port=port) as server:
            assert_one_error(server, str(port), "serve.port")
            assert len(server.log.splitlines()) == 1


def test_a_mistyped_key(checkpoint):
    with Server(checkpoint, "infer.max_req=4") as server:
        assert_one_error(server, "max_reqs")
        with pytest.raises(ProcessLookupError):  # the engine's process had been started
            os.killpg(server.process.pid, 0)


def test_a_model_that_the_engine_refuses(tmp_path, scratch):
    (tmp_path / "config.json").write_text('{"model_type": "abacus"}')
    with Server(tmp_path, env={"TMPDIR": str(scratch)}) as server:
        assert_one_error(server, "abacus")
    assert not list(scratch.glob("chitu-*"))
