import pytest

from envshard_operator.scaling.sizing import PodLoad, Sizer, need

SPEC = {"slotsPerShard": 10, "autoscale": {"minShards": 0, "maxShards": 8, "scaleDownSeconds": 60}}
IDLE, BUSY = PodLoad(), PodLoad(used=4, busy=1.0)


@pytest.mark.parametrize(
    ("shards", "gateways", "count", "reason"),
    [
        ([IDLE] * 3, [], 0, "Idle"),
        ([BUSY] * 2, [], 4, "Busy"),
        ([PodLoad(1, busy=1.0), IDLE], [], 1, "Busy"),  # One env cannot use two shards.
        ([PodLoad(4, busy=0.6)] * 2, [], 2, "SlotsInUse"),
        ([PodLoad(1)] * 3 + [IDLE], [], 3, "SlotsInUse"),
        ([PodLoad(10, wanted=12)] * 2, [], 4, "SlotsWanted"),
        ([], [PodLoad(wanted=1)], 1, "SlotsWanted"),
    ],
)
def test_what_a_load_needs(shards, gateways, count, reason):
    size = need(SPEC, shards, gateways)
    assert (size.shards, size.reason) == (count, reason)


def test_a_client_at_its_cap_needs_another_shard_although_slots_are_free():
    assert need(SPEC | {"slotsPerClient": 2}, [PodLoad(2, wanted=1)], []).shards == 2


def sizes(load_at, seconds, current=1, **bounds):
    """Each size that a set goes through, with its time. `load_at` gives None if it is unknown."""
    sizer = Sizer(SPEC | {"autoscale": SPEC["autoscale"] | bounds}, current, 0)
    changes = []
    for now in range(0, seconds, 2):
        load = load_at(now)
        sizer.observe([load] * sizer.current, [], now) if load else sizer.hold(now)
        if (shards := sizer.size().shards) != sizer.current:
            sizer.current = shards
            changes.append((now, shards))
    return changes


def test_a_set_doubles_under_load_and_goes_to_its_minimum_once_idle_for_the_whole_period():
    changes = sizes(lambda now: BUSY if now < 20 else IDLE, 200, minShards=1)
    assert changes == [(0, 2), (2, 4), (4, 8), (80, 1)]


def test_bursts_cause_no_flapping():
    assert sizes(lambda now: BUSY if now % 50 < 6 else IDLE, 1000, current=8) == []


def test_a_paused_trainer_keeps_every_shard_that_it_has_slots_on():
    assert sizes(lambda now: PodLoad(used=1), 1000, current=5) == []


def test_episodes_too_short_to_be_seen_keep_a_shard():
    assert sizes(lambda now: PodLoad(resets=now), 1000) == []


def test_nothing_is_removed_until_a_whole_period_has_been_seen():
    assert sizes(lambda now: IDLE if now > 500 else None, 1000, current=4) == [(562, 0)]


def test_a_wake_holds_for_the_period_and_within_the_bounds():
    sizer = Sizer(SPEC, 0, 0)
    sizer.wake(20, 100)
    sizer.observe([], [], 150)
    assert (sizer.size().shards, sizer.size().reason) == (8, "Woken")


def test_a_capped_client_gets_all_the_shards_for_its_vector_at_once():
    assert need(SPEC | {"slotsPerClient": 2}, [PodLoad(wanted=12)], []).shards == 6
