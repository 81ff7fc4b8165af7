"""`stillup plan`: what each GPU would hold and run, from `config.json` alone."""

import re
from collections.abc import Iterable
from typing import Any

import yaml
from rich.console import Console
from rich.table import Table

from attention.choice import LIBRARIES, Need, known_refusal, refusals
from attention.description import AttentionDescription
from contracts.cache_kinds import Capacity
from contracts.errors import StartupError
from contracts.hardware import GIB, Device
from contracts.settings import Settings
from execution.rank_setup import RankSetup
from execution.startup.assignment import plan_ranks
from kv.layout import requests_at_once, reserved_state_blocks, tokens_held
from modeling.checkpoint.files import read_model_spec
from serve_app.cli.what_fits import estimate_capacity, naming_what_fits
from serve_app.front_door import tls
from serve_app.ray_cluster import SERVE_TUNING
from serve_app.text.model_text import Text

# Compute capability, and for each advertised size in GB, the GiB that CUDA has of it. The usual
# size is first. Cards with GDDR6 and ECC, such as the L4, give up a sixteenth for the check bits.
GPUS: dict[str, tuple[tuple[int, int], dict[float, float]]] = {
    "v100": ((7, 0), {32: 31.7, 16: 15.7}),
    "t4": ((7, 5), {16: 14.5}),
    "2080ti": ((7, 5), {11: 10.5, 22: 21.4}),
    "a100": ((8, 0), {80: 79.1, 40: 39.4}),
    "a800": ((8, 0), {80: 79.1, 40: 39.4}),
    "a10": ((8, 6), {24: 22.0}),
    "a40": ((8, 6), {48: 44.3}),
    "a6000": ((8, 6), {48: 47.4}),
    "3090": ((8, 6), {24: 23.5}),
    "l4": ((8, 9), {24: 22.0}),
    "l40": ((8, 9), {48: 44.3}),
    "l40s": ((8, 9), {48: 44.3}),
    "4090": ((8, 9), {24: 23.5}),
    "h100": ((9, 0), {80: 79.1}),
    "h800": ((9, 0), {80: 79.1}),
    "h20": ((9, 0), {96: 95.0}),
    "h200": ((9, 0), {141: 139.7}),
    "b200": ((10, 0), {180: 178.3}),
    "5090": ((12, 0), {32: 31.3}),
}
_SECRETS = {
    "api_key": "# The key is left out: start the head node with STILLUP_API_KEY.\n",
    "tenant_keys": "# Tenants are left out: start the head node with STILLUP_TENANT_KEYS.\n",
    "hf_token": "# The hub token is left out: start every node with HF_TOKEN.\n",
}
_CONTEXT_BYTES = 512 * 2**20  # the KV manager's CUDA context, which is there before anything else
_REQUEST_LENGTHS = (1024, 8192, 32768)


def imagined_gpus(text: str) -> list[Device]:
    """From a list such as `4x2080ti:22,a100`. Every library counts as installed, none compiled."""
    devices: list[Device] = []
    for word in text.lower().replace(" ", "").split(","):
        match = re.fullmatch(
            r"(?:(\d{1,4})x)?(?:rtx)?(\w+)(?::([1-9]\d*(?:\.\d+)?)(?:gi?b?)?)?", word
        )
        if not match or match[2] not in GPUS:
            raise StartupError(
                f"Can't read the GPU {word!r}. Write [COUNTx]NAME[:GB], with a name from "
                f"{', '.join(GPUS)}."
            )
        capability, sizes = GPUS[match[2]]
        usual = next(iter(sizes))
        advertised = float(match[3] or usual)
        total = int(sizes.get(advertised, advertised * sizes[usual] / usual) * GIB)
        facts = match[2].upper(), capability, total, total - _CONTEXT_BYTES
        for _ in range(int(match[1] or 1)):
            libraries = LIBRARIES - {"flashinfer-jit-cache"}
            devices.append(
                Device("cuda", *facts, label=f"cuda:{len(devices)}", libraries=libraries)
            )
    return devices


def parallelism_for(all_gpus: list[Device], engines: int) -> dict[str, int]:
    """Use them all: equal GPUs share each layer, and unequal ones take layers by their memory."""
    gpus = all_gpus[: max(1, len(all_gpus) // engines)]
    equal = len({gpu.total_bytes for gpu in gpus}) == 1
    return {"tensor_parallel_size" if equal else "pipeline_parallel_size": len(gpus)}


def plan_for(settings: Settings, gpus: str | None) -> list[RankSetup]:
    devices = imagined_gpus(gpus) if gpus else _local_devices(settings)
    if len(devices) < settings.ranks:
        raise StartupError(
            f"The engine needs {settings.ranks} GPUs, but there are {len(devices)}. "
            "Lower the parallel sizes. `stillup plan --gpus` plans for other hardware."
        )
    names_text_files = settings.tokenizer or settings.chat_template is not None
    changes_sampling = settings.generation_config != "auto" or settings.override_generation_config
    if names_text_files or changes_sampling:
        Text(settings)  # refuses what it can't read
    model, devices = read_model_spec(settings), devices[: settings.ranks]
    with naming_what_fits(settings, model, devices):
        return plan_ranks(settings, model, devices)


def print_plan(ranks: list[RankSetup], request_length: int | None = None) -> None:
    first = ranks[0]
    with naming_what_fits(first.settings, first.model, [rank.device for rank in ranks]):
        capacity = estimate_capacity(ranks)
    columns = "Rank", "Device", "Layers", "Heads", "KV heads", "Weights", "KV pool", "Attention"
    table = Table(*columns, box=None, pad_edge=False)
    for rank in ranks:
        shard, device = rank.shard, rank.device
        mixers = [each.mixer for each in rank.model.layers_of(shard) if each.mixer.attention(shard)]
        table.add_row(
            str(shard.rank),
            f"{device.name} {device.total_bytes / GIB:.1f} GiB",
            _spans([shard.layers]),
            _spans(mixer.heads(shard) for mixer in mixers),
            _spans(mixer.kv_heads(shard) for mixer in mixers),
            f"{rank.weight_bytes / GIB:.1f} GiB",
            f"{capacity.blocks * rank.pool_layout.block_bytes / GIB:.1f} GiB",
            ", ".join(dict.fromkeys(rank.planned_backends.values())) or "none",
        )
    print(f"{first.settings.model}: {first.model.architecture} in {first.weight_kind}\n")
    Console(width=max(Console().width, 120), markup=False).print(table)
    if (engines := first.settings.data_parallel_size) > 1:
        print(f"\nThis is one of {engines} engines, which need {engines * len(ranks)} GPUs in all.")
    tokens = tokens_held(capacity.groups, capacity.blocks, first.settings.block_size)
    print(f"\nKV pool: about {tokens:,} tokens in {first.kv_dtype}. Context: {capacity.context:,}.")
    if reserved := reserved_state_blocks(capacity.groups):
        size = reserved * max(rank.pool_layout.block_bytes for rank in ranks) / 2**20
        print(f"Each request takes {size:,.0f} MiB of it for its recurrent state and snapshots.")
    usual = [length for length in _REQUEST_LENGTHS if length < capacity.context]
    print("\nRequests at once, by their tokens of prompt and answer:")
    for length in [request_length] if request_length else [*usual, capacity.context]:
        print(f"  {length:>9,} tokens: {_requests_at_once(first.settings, capacity, length)}")
    # Ranks that differ only in their number of heads make the same choice.
    choices = {(r.device.name, str(kind)): (r, kind) for r in ranks for kind in r.attention_kinds}
    several_kinds = len({words for _, words in choices}) > 1
    for (name, words), (rank, kind) in choices.items():
        layers = f", for {words}" if several_kinds else ""
        print(f"\nAttention on {name}{layers}:")
        _print_backends(rank, kind)


def _spans(spans: Iterable[range]) -> str:
    return ", ".join(dict.fromkeys(f"{span[0]}-{span[-1]}" for span in spans)) or "none"


def _print_backends(rank: RankSetup, kind: AttentionDescription) -> None:
    allowed, chosen = rank.backends, rank.planned_backends[kind]
    reasons = refusals(Need(rank.device, rank.dtype), [kind])
    for name, reason in (dict.fromkeys([chosen, *allowed]) | reasons).items():
        in_line = name in allowed and not known_refusal(name, kind)
        spare = "next in line" if in_line else reason or "not named"
        print(f"  {name:16} {'chosen' if name == chosen else spare}")


def serve_config(settings: Settings, host: str, port: int) -> str:
    args: dict[str, Any] = settings.model_dump(
        mode="json", exclude_unset=True, exclude={*_SECRETS, *tls.OPTIONS}
    )
    if settings.lora_modules:
        args["lora_modules"] = [module._asdict() for module in settings.lora_modules]
    application = {"name": "stillup", "import_path": "serve_app:build_app", "args": args}
    config = {
        "http_options": {"host": host, "port": port} | tls.serve_options(settings),
        "controller_options": {"runtime_env": {"env_vars": SERVE_TUNING}},
        "applications": [application],
    }
    notes = [note for name, note in _SECRETS.items() if getattr(settings, name)]
    return "".join(notes) + yaml.safe_dump(config, sort_keys=False)


def _requests_at_once(settings: Settings, capacity: Capacity, length: int) -> str:
    """For requests that share no prefix."""
    if length > capacity.context:
        return "none, since the context is shorter"
    chunk = settings.max_num_batched_tokens
    count = requests_at_once(capacity.groups, capacity.blocks, length, settings.block_size, chunk)
    if count > settings.max_num_seqs:
        return f"{settings.max_num_seqs:,}, or {count:,} with a higher --max-num-seqs"
    return f"{count:,}"


def _local_devices(settings: Settings) -> list[Device]:
    import torch

    from execution.startup.devices import describe_device

    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return [describe_device("cpu")] * settings.ranks
    return [describe_device("cuda", index) for index in range(max(1, torch.cuda.device_count()))]
