"""The Prometheus server that chitu starts, and the dashboard's queries, on the real program."""

import json
import re
import socket
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
import pytest

from chitu.config.schema import ApiKey, Config, MetricsConfig, ServeConfig
from chitu.server.metrics import run_prometheus, write_unless_edited
from support.server import Server, free_port, has_ended, wait_until
from support.tools import find_or_skip

pytestmark = pytest.mark.slow

DASHBOARD = json.loads((Path(__file__).parents[2] / "docs/grafana.json").read_text())
KEY = "open-sesame"


@pytest.fixture
def settings(tmp_path):
    find_or_skip("prometheus")
    return MetricsConfig(
        prometheus_listening_port=free_port(),
        prometheus_config_file=str(tmp_path / "prometheus.yml"),
        prometheus_data_dir=str(tmp_path / "data"),
        prometheus_scrape_interval=0.25,
    )


def query(settings, expression):
    """The series that answer; none while Prometheus starts."""
    url = f"http://127.0.0.1:{settings.prometheus_listening_port}/api/v1/query"
    with suppress(httpx.TransportError):
        response = httpx.get(url, params={"query": expression}, trust_env=False)
        if response.status_code != 503:
            assert response.status_code == 200, response.text
            return response.json()["data"]["result"]
    return []


def prometheus_under(pid=None):
    def find():
        return [each for each in psutil.Process(pid).children() if each.name() == "prometheus"]

    return wait_until(find)[0]


def listening_hosts(process):
    def find():
        return {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}

    return wait_until(find)


def test_the_dashboard_asks_only_for_what_is_there(settings, tiny):
    targets = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
    named = set(re.findall(r"chitu_\w+", json.dumps(DASHBOARD)))
    assert targets and named <= tiny.samples().keys()

    with run_prometheus(Config(metrics=settings), tiny.url):
        prometheus = prometheus_under()
        assert listening_hosts(prometheus) == {"127.0.0.1"}
        wait_until(lambda: query(settings, "count_over_time(chitu_build_info[1m]) > 1"))
        for target in targets:
            expression = target["expr"].replace("$instance", ".*").replace("$__rate_interval", "1m")
            assert query(settings, expression), expression
    assert has_ended(prometheus)


def test_it_scrapes_through_tls_and_a_key_and_dies_with_the_server(settings, checkpoint, tmp_path):
    pem = tmp_path / "server.pem"
    arguments = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=elsewhere -keyout {pem} -out {pem}"
    subprocess.run([find_or_skip("openssl"), *arguments.split()], check=True, capture_output=True)
    with Server(
        checkpoint,
        f"serve.ssl_certfile={pem}",
        f"serve.api_keys=[{{key: {KEY}}}]",
        "serve.validate_api_key=true",
        f"metrics.prometheus_listening_port={settings.prometheus_listening_port}",
        cwd=tmp_path,
    ) as server:
        wait_until(lambda: query(settings, "chitu_build_info"))
        prometheus = prometheus_under(server.process.pid)
        family = [prometheus, *prometheus.children()]
        assert KEY not in server.log + " ".join(prometheus.cmdline())
        assert "WARNING server" not in server.log

        def files_with_key():
            files = [path for path in tmp_path.rglob("*") if path.is_file()]
            return [path for path in files if KEY.encode() in path.read_bytes()]

        assert [path.stat().st_mode & 0o777 for path in files_with_key()] == [0o600]
        server.process.kill()
        wait_until(lambda: all(map(has_ended, family)))
        assert not files_with_key()


@pytest.mark.parametrize(("locked", "host"), [(False, "127.0.0.2"), (True, "127.0.0.1")])
def test_it_listens_where_the_server_does_unless_keys_guard_that(settings, tiny, locked, host):
    serve = ServeConfig(host="127.0.0.2", api_keys=(ApiKey(key=KEY),), validate_api_key=locked)
    with run_prometheus(Config(serve=serve, metrics=settings), tiny.url):
        assert listening_hosts(prometheus_under()) == {host}


def test_a_file_is_rewritten_until_the_user_edits_it(tmp_path):
    path = tmp_path / "new" / "prometheus.yml"
    assert write_unless_edited(path, "one: 1\n") and write_unless_edited(path, "two: 2\n")
    edited = path.read_text() + "three: 3\n"
    path.write_text(edited)
    assert not write_unless_edited(path, "four: 4\n")
    assert path.read_text() == edited and "two: 2" in edited


def test_the_users_own_file_is_used_and_its_mistake_is_a_warning(settings, tiny, caplog):
    path = Path(settings.prometheus_config_file)
    path.write_text("scrape_confgis: []\n")
    with run_prometheus(Config(metrics=settings), tiny.url):
        wait_until(lambda: "Prometheus ended" in caplog.text)
    assert "scrape_confgis" in caplog.text
    assert path.read_text() == "scrape_confgis: []\n"


def warning_of(settings, server, caplog):
    with run_prometheus(Config(metrics=settings), server.url):
        [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    return warning


def test_a_missing_program_is_a_warning(tiny, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert "on PATH" in warning_of(MetricsConfig(prometheus_listening_port=0), tiny, caplog)
    assert not list(tmp_path.iterdir())


def test_a_busy_port_is_a_warning(settings, tiny, caplog):
    port = settings.prometheus_listening_port
    with socket.create_server(("127.0.0.1", port)):
        assert str(port) in warning_of(settings, tiny, caplog)


@pytest.mark.parametrize("setting", ["prometheus_config_file", "prometheus_data_dir"])
def test_a_place_that_cannot_be_written_is_a_warning(settings, tiny, tmp_path, caplog, setting):
    (tmp_path / "blocked").touch()  # a read-only folder would not stop root
    settings = replace(settings, **{setting: str(tmp_path / "blocked" / "inside")})
    assert "blocked" in warning_of(settings, tiny, caplog)
