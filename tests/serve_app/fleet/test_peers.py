import asyncio
import signal
import subprocess

import pytest

from actors.supervision.fencing import start_ticks
from contracts.monitoring import Process
from serve_app.fleet import peers
from serve_app.fleet.peers import Peer, Peers
from serve_app.fleet.reports import IngressReport


@pytest.mark.parametrize(("is_frozen", "cause"), [(True, "was stopped by a signal"), (False, None)])
def test_a_silent_replica_that_is_starting_is_killed_only_if_frozen(monkeypatch, is_frozen, cause):
    monkeypatch.setattr(peers, "_SILENCE_SECONDS", 0.02)
    monkeypatch.setattr(peers, "_KILL_SECONDS", 0.02)
    watcher = object.__new__(Peers)  # Its constructor needs a Serve replica.
    watcher.process = Process("node", "", 0, 0)

    async def outwait(child):
        process = Process("node", "", child.pid, start_ticks(child.pid))
        peer = Peer("starting", "ingress", process, IngressReport(has_started=False))
        return await watcher._outwait(peer, asyncio.ensure_future(asyncio.sleep(1)))

    with subprocess.Popen(["sleep", "60"]) as child:
        if is_frozen:
            child.send_signal(signal.SIGSTOP)
        found, is_alive = asyncio.run(outwait(child)), child.poll() is None
        child.kill()
    assert (found, is_alive) == (cause, not is_frozen)
