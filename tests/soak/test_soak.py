import pytest

from tests.soak.run import soak


@pytest.mark.timeout(600)  # It starts many shards, beside the cluster's tests.
def test_a_short_soak_loses_nothing(capfd):
    report = soak(faults=16, seed=1, players=4)
    assert len(report["faults"]) == 7
    assert report["stats"]["replayed"] and report["stats"]["reconnects"]
    assert not report["stats"]["lost"]
    assert "Traceback" not in capfd.readouterr().err
