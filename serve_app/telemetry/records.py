"""Who sent a request, and what became of it. Neither record holds any of its text."""

from dataclasses import dataclass, field

from contracts.requests import DEFAULT_TENANT


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str = DEFAULT_TENANT
    x_request_id: str = ""  # the header by which a client or a proxy names the request
    trace_headers: dict[str, str] = field(default_factory=dict)

    def salt(self, cache_salt: str = "") -> bytes:
        """What keeps its entries in a cache apart from those of other tenants and salts."""
        # No text has this byte in UTF-8, so no `cache_salt` can pass for a tenant's name.
        own = b"" if self.tenant == DEFAULT_TENANT else b"\xfd%b\xfd" % self.tenant.encode()
        return own + cache_salt.encode()


ANONYMOUS = Caller()  # for calls that come by no HTTP route


@dataclass(frozen=True, slots=True)
class EndedRequest:
    """Its times start when it is queued. Those that need a first token are None without one."""

    id: str  # as in its reply
    caller: Caller
    model: str
    priority: int
    engines: list[str]  # the replicas that it was given to, in order
    finish_reasons: list[str]  # of each choice: stop, length, abort or error
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    queue_seconds: float | None
    first_token_seconds: float | None
    total_seconds: float
