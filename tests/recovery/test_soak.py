from tests.soak import soak


def test_a_short_soak_loses_nothing():
    report = soak(faults=6, seed=1, players=20)
    assert len(report["faults"]) == 5
    assert report["replayed"] and report["moved"] and report["reconnects"]
    assert "lost" not in report
