"""The operations of a step in plain torch. Each fused kernel must agree with its twin here."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from contracts.steps import NO_TOKEN
from gpu_ops.experts import Experts, Router, mix_in_turn
from gpu_ops.lora import Lora, add_lora, own_rows
from gpu_ops.noise import gumbel_noise
from gpu_ops.recurrence.delta_rule import DeltaRule, delta_rule
from gpu_ops.recurrence.step import RecurrentStep, as_words
from gpu_ops.weight_layout import Packing, dequantize

_ROWS = 16  # of logits at a time, to bound the temporaries


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs], or packed codes
    bias: Tensor | None = None
    packing: Packing | None = None
    successor: Tensor | None = None  # the weight that is read next, which a kernel may prefetch
    lora: Lora | None = None

    @property
    def active_lora(self) -> Lora | None:
        """None too in a step with no adapter, which so runs the same kernels as without LoRA."""
        return self.lora if self.lora and self.lora.batch.is_active else None

    @property
    def is_sorted(self) -> bool:
        return self.packing is not None and self.packing.order is not None


class Norm(NamedTuple):
    gain: Tensor
    eps: float


class LatentForm(NamedTuple):
    """How one layer of latent attention relates its heads to the latent in the cache."""

    norm: Norm  # of the latent
    key_weights: Tensor  # [heads, plain size, latent size]: a head's unrotated key from a latent
    value_weights: Tensor  # [heads, value size, latent size]
    interleaved: bool  # as in `rotate_and_store`
    query_scale: float
    kv_scale: Tensor | None  # [1]. An FP8 pool holds its entries divided by this.


# One term of a sum, and the norm that is applied to it first, if any.
Term = tuple[Tensor, Norm | None]
# It takes the arguments of `TorchOps.project`.
ProjectKernel = Callable[[Tensor, Linear, Norm | None, bool, Tensor | None], Tensor]


class TorchOps:
    experts_fit_graphs = False  # `mix_experts` reads back to the host, which a CUDA graph can't.
    checksum_words = 2**22  # summed at a time, to bound the 64-bit copy

    def warm_up_rows(self, quantized: bool) -> tuple[int, ...]:
        """A step size for each set of kernels that products turn to."""
        return ()

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], eps=norm.eps).to(x.dtype) * norm.gain

    def add_normalized(
        self, x: Tensor, terms: Sequence[Term], norm: Norm, scalar: Tensor | None = None
    ) -> Tensor:
        """`(x + norm(sum of one or two terms)) * scalar`, in place."""
        first, *others = (self.normalize(term, own) if own else term for term, own in terms)
        x += self.normalize(sum(others, first), norm)
        return x if scalar is None else x.mul_(scalar)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

    def gate(self, gate_up: Tensor, gelu: bool = False) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up

    def sigmoid_gate(self, values: Tensor, gates: Tensor) -> Tensor:
        """`values`, which may be overwritten, times the sigmoid of each one's gate."""
        return values * gates.sigmoid()

    def gate_rows(self, values: Tensor, x: Tensor, norm: Norm, weight: Tensor) -> Tensor:
        """The same with one gate for each row: the product of `norm(x)` and a one-row `weight`."""
        return values * F.linear(self.normalize(x, norm), weight).sigmoid()

    def project(
        self,
        x: Tensor,
        linear: Linear,
        norm: Norm | None = None,
        gated: bool = False,
        onto: Tensor | None = None,
    ) -> Tensor:
        """Normalize, multiply, then gate or add to `onto`. Every dense product comes this way."""
        if lora := linear.active_lora:
            x = self.normalize(x, norm) if norm else x
            return self._project_adapted(x, linear._replace(lora=None), lora, gated, onto)
        weight, packing = linear.weight, linear.packing
        if packing and packing.order is not None:
            x = self.normalize(x, norm) if norm else x
            x, norm = x.index_select(1, packing.order), None
        if kernel := self.choose_kernel(x, linear):
            return kernel(x, linear, norm, gated, onto)
        x = self.normalize(x, norm) if norm else x
        weight = self.dequantize(weight, packing, x.dtype) if packing else weight
        out = self.matmul(x, weight, linear.bias, onto)
        return self.gate(out) if gated else out

    def _project_adapted(
        self, x: Tensor, base: Linear, lora: Lora, gated: bool, onto: Tensor | None
    ) -> Tensor:
        return self.add_lora(self.project(x, base, onto=onto), x, lora, gated)

    def project_gated(
        self, x: Tensor, linear: Linear, norm: Norm | None = None, gelu: bool = False
    ) -> Tensor:
        if gelu:
            return self.gate(self.project(x, linear, norm), gelu=True)
        return self.project(x, linear, norm, gated=True)

    def project_onto(self, residual: Tensor, x: Tensor, linear: Linear) -> None:
        self.project(x, linear, onto=residual)

    def add_lora(self, out: Tensor, x: Tensor, lora: Lora, gated: bool = False) -> Tensor:
        """Add each row's B A x to `out` in place, or gate that sum into a new tensor."""
        add_lora(out, x, lora)
        return self.gate(out) if gated else out

    def choose_kernel(self, x: Tensor, linear: Linear) -> ProjectKernel | None:
        """A kernel that does all of this projection sooner than torch's own product would."""
        return None

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, onto: Tensor | None) -> Tensor:
        if onto is None:
            return F.linear(x, weight, bias)
        onto.addmm_(x, weight.T)
        return onto if bias is None else onto.add_(bias)

    def dequantize(self, weight: Tensor, packing: Packing, dtype: torch.dtype) -> Tensor:
        return dequantize(weight, packing, dtype)

    def mix_experts(
        self, x: Tensor, norm: Norm, router: Router, experts: Experts, onto: Tensor | None = None
    ) -> Tensor:
        """Normalize, route, and sum each token's gated experts by their weights.

        The sum is added in place to `onto`, which may be `x`, or else is a new tensor.
        """
        if len(x) == 0 or len(experts.gate_up.weight) == 0:  # A split can leave a rank nothing.
            return torch.zeros_like(x) if onto is None else onto
        return self._mix_experts(x, norm, router, experts, onto)

    def _mix_experts(
        self, x: Tensor, norm: Norm, router: Router, experts: Experts, onto: Tensor | None
    ) -> Tensor:
        return mix_in_turn(self, x, norm, router, experts, onto)

    def expert_warm_up_rows(self, router: Router, experts: Experts) -> tuple[int, ...]:
        """Step sizes that between them use every kernel that `mix_experts` can choose."""
        return ()

    def rotate_and_store(
        self,
        qkv: Tensor,  # [tokens, (heads + 2 * KV heads) * head size]; strided; may be overwritten
        rotations: Tensor,
        slot_mapping: Tensor,  # block * block size + offset; negative for a row that is not stored
        keys: Tensor,
        values: Tensor,
        qk_norms: tuple[Norm, Norm] | None,
        kv_scales: Tensor | None = None,
        interleaved: bool = False,  # Neighbours turn together, not i and i + rotary size / 2.
        rotary_size: int | None = None,  # of a head's first dimensions, if not all of them turn
        value_norm: bool = False,  # V is normalized like K, but with no gain.
    ) -> Tensor:
        """Apply RoPE, write K and V to the pool, and return Q as [tokens, heads, head size].

        However they were paired, Q and K come out with pair i at i and i + head size / 2.
        K and V are stored divided by their scales, and Q is multiplied by K's, so attention needs
        to know of neither. The caller multiplies its result by V's.
        """
        kv_heads, size = keys.shape[2:]
        heads = qkv.unflatten(1, (-1, size))
        qk, v = heads[:, :-kv_heads], heads[:, -kv_heads:]
        if qk_norms:
            q, k = qk[:, :-kv_heads], qk[:, -kv_heads:]
            qk = torch.cat([self.normalize(q, qk_norms[0]), self.normalize(k, qk_norms[1])], 1)
            if value_norm:
                v = F.rms_norm(v.float(), (size,), eps=qk_norms[1].eps)
        cos, sin = rotations[:, None].unbind(-1)
        low, high = _pairs(qk, interleaved, rotary_size or size)
        qk = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
        q, k = qk[:, :-kv_heads], qk[:, -kv_heads:]
        if kv_scales is not None:
            q.unflatten(1, (kv_heads, -1)).mul_(kv_scales[0, :, None, None])
            largest = torch.finfo(keys.dtype).max
            k = (k / kv_scales[0, :, None]).clamp_(-largest, largest)
            v = (v / kv_scales[1, :, None]).clamp_(-largest, largest)
        _store(slot_mapping, (keys, k), (values, v))
        return q.to(qkv.dtype)

    def absorb_and_store(
        self,
        queries: Tensor,  # [tokens, heads, plain size + rotary size]
        compressed: Tensor,  # [tokens, latent size + rotary size]; its rows may be strided
        rotations: Tensor,
        slot_mapping: Tensor,
        pool: Tensor,  # [blocks, block size, 1, latent size + rotary size]
        latent: LatentForm,
    ) -> Tensor:
        """Latent attention's `rotate_and_store`. It stores the normalized latent and the rotated
        key as one key, and returns [tokens, heads, that key's size] queries that score against it.
        """
        plain_size, latent_size = latent.key_weights.shape[1:]
        cos, sin = rotations[:, None].unbind(-1)

        def rotated(heads: Tensor) -> Tensor:
            low, high = _pairs(heads, latent.interleaved, heads.shape[-1])
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        normed = self.normalize(compressed[:, :latent_size].contiguous(), latent.norm)
        key = torch.cat([normed[:, None], rotated(compressed[:, None, latent_size:])], -1)
        absorbed = torch.einsum("thp,hpl->thl", queries[..., :plain_size], latent.key_weights)
        q = torch.cat([absorbed, rotated(queries[..., plain_size:])], -1).mul_(latent.query_scale)
        if latent.kv_scale is not None:
            q *= latent.kv_scale
            largest = torch.finfo(pool.dtype).max
            key = (key / latent.kv_scale).clamp_(-largest, largest)
        _store(slot_mapping, (pool, key))
        return q.to(queries.dtype)

    def expand_values(self, attended: Tensor, latent: LatentForm) -> Tensor:
        """Each head's mean of the latents, [tokens, heads, latent size], to its mean value."""
        out = torch.einsum("thl,hvl->thv", attended, latent.value_weights).contiguous()
        return out if latent.kv_scale is None else out.mul_(latent.kv_scale)

    def absorb_lora(
        self, absorbed: Tensor, queries: Tensor, latent: LatentForm, lora: Lora
    ) -> None:
        """Add to what `absorb_and_store` returned the part that its key weights' adapter gives.

        In B, each head has its key's outputs and then its value's.
        """
        heads, plain_size, latent_size = latent.key_weights.shape
        b = lora.b.unflatten(2, (heads, -1))[..., :plain_size]
        shrunk = own_rows(torch.einsum("thp,srhp->sthr", queries[..., :plain_size], b), lora)
        shrunk = shrunk if latent.kv_scale is None else shrunk.mul_(latent.kv_scale)
        update = torch.einsum("sthr,srl->thl", shrunk, lora.a)
        absorbed[..., :latent_size].add_(update, alpha=latent.query_scale)

    def expand_lora(self, values: Tensor, attended: Tensor, latent: LatentForm, lora: Lora) -> None:
        """The same for `expand_values`."""
        heads, plain_size, _ = latent.key_weights.shape
        b = lora.b.unflatten(2, (heads, -1))[..., plain_size:]
        shrunk = own_rows(torch.einsum("thl,srl->sthr", attended, lora.a), lora)
        shrunk = shrunk if latent.kv_scale is None else shrunk.mul_(latent.kv_scale)
        values += torch.einsum("sthr,srhv->thv", shrunk, b)

    def delta_rule(
        self,
        qkvz: Tensor,  # [tokens, the convolution's channels and then the output's gates]
        ba: Tensor,  # [tokens, each head's logit of beta and then each one's of the decay]
        layer: DeltaRule,
        step: RecurrentStep,
        pages: Tensor,  # the pool
    ) -> Tensor:
        """Advance each chunk's state in the pool, and return [tokens, heads * value size]."""
        return delta_rule(qkvz, ba, layer, step, as_words(pages))

    def has_delta_rule_kernels(self, key_size: int, value_size: int, conv_width: int) -> bool:
        """Without them, `delta_rule` takes prompts in turn on the host, which a graph can't."""
        return False

    def penalize(self, logits: Tensor, rows: Tensor, seen: Tensor, penalties: Tensor) -> None:
        """`rows` pairs a row of `logits` with one of `seen`: 2 * count in the answer + in prompt.

        `penalties` has (presence, frequency, repetition) for each pair.
        """
        for pairs, some in zip(rows.split(_ROWS), penalties.split(_ROWS), strict=True):
            presence, frequency, repetition = some[:, :, None].unbind(1)
            values, marks = logits[pairs[:, 0]], seen[pairs[:, 1]]
            repeated = torch.where(values > 0, values / repetition, values * repetition)
            repeated -= frequency * (marks >> 1) + presence * (marks > 1)
            logits[pairs[:, 0]] = torch.where(marks > 0, repeated, values)

    def mask(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        """Forbid in each of `rows` the tokens whose bit is 0, in int32 words, lowest first."""
        shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
        for some, words in zip(rows.split(_ROWS), bits.split(_ROWS), strict=True):
            allowed = ((words.view(torch.uint8)[:, :, None] >> shifts) & 1).flatten(1)
            logits[some] = logits[some].masked_fill(allowed[:, : logits.shape[1]] == 0, -torch.inf)

    def logit_floors(self, logits: Tensor, filters: Tensor) -> Tensor:
        """The least logit of each row that passes its (temperature, top-k, top-p, min-p)."""
        chunks = zip(logits.split(_ROWS), filters.split(_ROWS), strict=True)
        return torch.cat([_sorted_floors(*chunk) for chunk in chunks])

    def sample(self, logits: Tensor, temperatures: Tensor, floors: Tensor, keys: Tensor) -> Tensor:
        """Draw a token for each row by the Gumbel-max trick. Temperature 0 is the largest logit."""
        scores = logits.float().masked_fill(logits < floors[:, None], -torch.inf)
        scores += temperatures[:, None] * gumbel_noise(keys, logits.shape[1])
        return self.argmax(scores)

    def argmax(self, scores: Tensor) -> Tensor:
        """Each row's best token, or `NO_TOKEN` if the row has overflowed to infinity or NaN."""
        best, tokens = scores.max(dim=1)
        return torch.where(best < torch.inf, tokens, NO_TOKEN).int()

    def checksums(self, pages: Tensor, blocks: Tensor) -> Tensor:
        """[blocks, pages of a block] sums of `pages`, int32 [pages of a block, all blocks, words].

        Odd weights make any changed or moved word count, and the 1 makes zeroed memory invalid.
        """
        weights = torch.arange(pages.shape[2], device=pages.device) * 2 + 1
        count = max(1, self.checksum_words // pages[:, 0].numel())
        sums = [(pages.index_select(1, some) * weights).sum(2) for some in blocks.split(count)]
        return torch.cat(sums, dim=1).T + 1

    def copy_blocks(self, pages: Tensor, sums: Tensor, pairs: Tensor) -> None:
        """Copy blocks by `pairs`, [pairs, (source, target)]. `sums` gets the targets' checksums.

        `pages` is as for `checksums`, and `sums` is [all blocks, pages of a block].
        """
        count = max(1, self.checksum_words // pages[:, 0].numel())
        for some in pairs.split(count):
            pages.index_copy_(1, some[:, 1], pages.index_select(1, some[:, 0]))
        sums[pairs[:, 1]] = self.checksums(pages, pairs[:, 1].contiguous())


def _store(slot_mapping: Tensor, *pools_and_rows: tuple[Tensor, Tensor]) -> None:
    """A row that is not stored writes zeros to the scratch block, which keeps shapes fixed."""
    stored, targets = (slot_mapping >= 0)[:, None, None], slot_mapping.clamp(min=0)
    for pool, new in pools_and_rows:  # as bytes, since not every device indexes FP8
        as_bytes = new.to(pool.dtype).view(torch.uint8)
        pool.flatten(0, 1).view(torch.uint8)[targets] = as_bytes * stored


def _pairs(heads: Tensor, interleaved: bool, rotary_size: int) -> tuple[Tensor, Tensor]:
    """The first and the second member of each pair. Pairs that don't turn come last."""
    if interleaved:
        return heads[..., ::2], heads[..., 1::2]
    low, high = heads[..., :rotary_size].chunk(2, dim=-1)
    if rotary_size < heads.shape[-1]:
        still_low, still_high = heads[..., rotary_size:].chunk(2, dim=-1)
        low, high = torch.cat([low, still_low], -1), torch.cat([high, still_high], -1)
    return low, high


def _sorted_floors(logits: Tensor, filters: Tensor) -> Tensor:
    temperature, top_k, top_p, min_p = filters[:, :, None].unbind(1)
    ranked = logits.float().sort(dim=1, descending=True).values
    vocab = ranked.shape[1]
    kth = ranked.gather(1, torch.where(top_k > 0, top_k, vocab).long().clamp(max=vocab) - 1)
    mass = ((ranked - ranked[:, :1]) / temperature).exp() * (ranked >= kth)
    ahead = mass.cumsum(dim=1) - mass
    kept = (ahead < top_p * mass.sum(dim=1, keepdim=True)).sum(dim=1, keepdim=True)
    nucleus = torch.where(top_p < 1, ranked.gather(1, (kept - 1).clamp(min=0)), kth)
    likely = ranked[:, :1] + temperature * min_p.log()
    floors = torch.maximum(torch.maximum(kth, nucleus), likely)
    return torch.where(temperature > 0, floors, -torch.inf)[:, 0]
