"""Settings for one side of a cluster."""

from pathlib import Path

import msgspec
import pytest

from chitu.cluster.__main__ import cluster
from chitu.errors import ChituError
from chitu.recipe import recipe

SPLIT = ["--prefill=1", "--decode=1", "--cfg=job"]
RECIPE = [str(Path(__file__).with_name("recipes.yaml")), "DeepSeek-R1", "--dry-run"]


def test_both_sides_are_printed(capsys):
    cluster([*SPLIT, "decode.infer.max_reqs=3", "prefill.serve.log_level=debug"])
    sides = msgspec.yaml.decode(capsys.readouterr().out)
    assert sides["decode"]["infer"]["max_reqs"] == 3 != sides["prefill"]["infer"]["max_reqs"]
    assert sides["prefill"]["serve"]["log_level"] == "debug"


@pytest.mark.parametrize(("command", "arguments"), [(cluster, SPLIT), (recipe, RECIPE)])
@pytest.mark.parametrize(
    "setting",
    ["prefill.serve.port=8000", "decode.dp_config.router.load_balancer_algorithm=random"],
)
def test_the_routers_settings_take_no_side(command, arguments, setting):
    with pytest.raises(ChituError, match="not for one side"):
        command([*arguments, setting])


def test_a_setting_that_launching_replaces_gets_a_warning(caplog):
    cluster([*SPLIT, "dp_config.router.port=8000"])
    assert "dp_config.router.port has no effect here" in caplog.text
