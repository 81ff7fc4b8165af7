"""`stillup status`: the status page, for a terminal."""

import json
import time
import urllib.request
from typing import Any

from rich.console import Console
from rich.table import Table

from contracts.errors import StartupError

_RATE_SECONDS = 0.5
_INCIDENTS = 10


def show(url: str, api_key: str | None) -> None:
    before, began = _fetch(url, api_key), time.monotonic()
    time.sleep(_RATE_SECONDS)
    status = _fetch(url, api_key)
    console = Console(width=max(Console().width, 120), markup=False, highlight=False)
    reason = f" ({status['reason']})" if status["reason"] else ""
    models = ", ".join(model["model"] for model in status["models"])
    console.print(f"{models}: {status['state']}{reason}, epoch {status['epoch']}")
    requests, kv = status["requests"], status["kv"]
    load = f"{requests['running']} running, {requests['waiting']} waiting; "
    load += f"KV {_share(kv)} of {kv['total_blocks']:,} blocks"
    tokens = status["tokens"]["generated"] - before["tokens"]["generated"]
    if tokens >= 0:  # The total falls if an ingress's counts are lost with it.
        load += f"; {tokens / (time.monotonic() - began):,.0f} tokens/s"
    for prefill in status["prefills"]:
        load += f"\nLong prompt: {prefill['computed']:,} of {prefill['tokens']:,} tokens computed"
    console.print(load, end="\n\n")
    engines = [
        e
        | e["requests"]
        | {"kv": _share(e["kv"]), "gpus": "{used} of {wanted}".format(**e["gpus"])}
        for e in status["engines"]
    ]
    console.print(_table(engines, "replica", "model", "state", "gpus", "running", "waiting", "kv"))
    console.print()
    columns = "role", "replica", "rank", "node", "pid", "device", "attention"
    console.print(_table(status["actors"], *columns))
    incidents = status["incidents"][-_INCIDENTS:]
    console.print()
    console.print(
        _table(incidents, "time", "pause_ms", "cause", "action") if incidents else "No incidents."
    )


def _share(kv: dict[str, int]) -> str:
    return f"{kv['used_blocks'] / max(1, kv['total_blocks']):.0%}"


def _table(rows: list[dict[str, Any]], *columns: str) -> Table:
    table = Table(
        *(name.replace("_", " ").capitalize() for name in columns), box=None, pad_edge=False
    )
    for row in rows:
        table.add_row(*("" if row.get(name) is None else str(row[name]) for name in columns))
    return table


def _fetch(url: str, api_key: str | None) -> dict[str, Any]:
    url = f"{'' if '://' in url else 'http://'}{url.rstrip('/')}/status"
    # urllib writes headers in Latin-1, and the server expects a key's bytes in UTF-8.
    key = (api_key or "").strip().encode().decode("latin-1")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, None, headers), timeout=10
        ) as reply:
            return json.load(reply)
    except (OSError, ValueError) as error:
        hint = " Give --api-key." if getattr(error, "code", None) == 401 else ""
        raise StartupError(f"Can't read {url}: {error}.{hint}") from None
