from contracts.monitoring import Incident
from serve_app.fleet.reports import Entry, History


def loss(replica, second, pause_ms, cause="died"):
    time = f"2026-01-01T00:{second // 60:02}:{second % 60:02}.000Z"
    return Entry(str(replica), "model", Incident(time, cause, "moved", pause_ms), "engine")


def test_witnesses_of_one_loss_agree_on_one_incident_with_the_longest_pause():
    one = History().with_entries(loss("a", 1, None), loss("b", 5, 0))
    two = History().with_entries(loss("a", 2, 900), loss("c", 3, 10))
    merged = one.merged(two)
    assert merged == two.merged(one) == merged.merged(one)
    assert [entry.incident.pause_ms for entry in merged.entries] == [900, 10, 0]
    assert merged.losses == {"engine": 3}


def test_the_witness_that_killed_a_replica_gives_the_cause():
    killer = History().with_entries(loss("a", 1, 10, "was stopped by a signal"))
    other = History().with_entries(loss("a", 2, 900))
    assert killer.merged(other) == other.merged(killer)
    assert killer.merged(other).entries == (loss("a", 2, 900, "was stopped by a signal"),)


def test_old_incidents_are_forgotten_and_still_counted():
    losses = [loss(number, number, 0) for number in range(300)]
    stale, history = History().with_entries(*losses[:50]), History().with_entries(*losses)
    assert history.merged(stale) == stale.merged(history) == history
    assert history.entries == tuple(losses[100:]) and history.losses == {"engine": 300}
