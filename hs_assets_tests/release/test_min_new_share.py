"""`automation.min_new_share`: the sensor waits until enough rows are new."""

from hs_assets.defs.local.instance import local_instance
from hs_assets_tests.support.daemon import AT_ONCE, Daemon
from hs_assets_tests.support.nights import planned, write_recipe
from hs_assets_tests.support.tiny import sums


def test_the_sensor_lets_new_rows_add_up_and_a_run_does_not_wait(released):
    write_recipe(released, automation=AT_ONCE | {"min_new_share": 0.04})
    with local_instance() as instance:
        daemon = Daemon(released, instance)
        for rows, versions in ((66, 1), (67, 2)):
            released.data(sums(0, rows))
            daemon.settle()
            assert len(released.pipeline().versions()) == versions
    released.data(sums(0, 68))
    assert planned(released).name == "v0003"
