"""Settings for one role of a cluster."""

from pathlib import Path

import msgspec
import pytest

from chitu.cli.cluster import cluster, recipe
from chitu.cluster import launch
from chitu.cluster.launch import SPARE_PORTS
from chitu.errors import ChituError
from chitu.utils.sockets import KEY_VARIABLE

DISAGGREGATED = ["--prefill=1", "--decode=1", "--cfg=job"]
RECIPE = [str(Path(__file__).parents[1] / "cluster/recipes.yaml"), "DeepSeek-R1", "--dry-run"]


@pytest.mark.parametrize(
    ("command", "arguments"), [(cluster, DISAGGREGATED), (recipe, [*RECIPE[:2], "--cfg=job"])]
)
def test_both_roles_are_printed(capsys, command, arguments):
    command([*arguments, "decode.infer.max_reqs=9", "prefill.serve.log_level=debug"])
    roles = msgspec.yaml.decode(capsys.readouterr().out)
    assert roles["decode"]["infer"]["max_reqs"] == 9 != roles["prefill"]["infer"]["max_reqs"]
    assert roles["prefill"]["serve"]["log_level"] == "debug"


@pytest.mark.parametrize(("command", "arguments"), [(cluster, DISAGGREGATED), (recipe, RECIPE)])
@pytest.mark.parametrize(
    "setting",
    ["prefill.serve.port=8000", "decode.dp_config.router.load_balancer_algorithm=random"],
)
def test_the_routers_settings_take_no_role(command, arguments, setting):
    with pytest.raises(ChituError, match="not for one role"):
        command([*arguments, setting])


def test_a_setting_that_launching_replaces_gets_a_warning(caplog):
    cluster([*DISAGGREGATED, "dp_config.router.port=8000"])
    assert "dp_config.router.port has no effect here" in caplog.text


def test_each_role_has_its_own_base_port(monkeypatch):
    workers = []
    monkeypatch.setenv(KEY_VARIABLE, "")  # launching sets it, and this puts the old one back
    monkeypatch.setattr(launch, "run_router", lambda _, own: workers.extend(own))
    cluster(["--prefill=2", "--decode=1", "prefill.dp_config.scheduler_base_port=31000"])
    *prefill, decode = (each.dp_config.scheduler_base_port for each in workers)
    assert prefill == [31000, 31001] and decode in SPARE_PORTS
