import psutil

from chitu.frontend.rank_process import early_rank_process


def test_a_process_that_is_never_launched_does_not_outlive_its_block():
    others = set(psutil.Process().children())
    with early_rank_process():
        [child] = set(psutil.Process().children()) - others
    assert not child.is_running()


def test_it_ends_by_itself_if_its_socket_closes_before_a_config_comes():
    with early_rank_process() as process:
        process.ask_to_stop("")
        assert "could not read its config" in process.wait()
