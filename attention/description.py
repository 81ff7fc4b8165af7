"""What a layer asks of an attention backend. It is free of torch, so that planning can read it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionDescription:
    """One kind of layer, on one rank. The heads are that rank's."""

    heads: int
    kv_heads: int
    head_size: int  # of the queries and keys
    value_size: int  # If it is smaller, the values are the first part of the keys.
    window: int = 0  # A token sees this many tokens, itself included. 0 is all.
    sinks: bool = False  # Each head has a logit that joins only the softmax's denominator.
    # Its keys are narrower than the pool's pages, so there are gaps between tokens. A mixer leaves
    # this alone, since it depends on the rank's other layers.
    strided: bool = False

    @property
    def latent(self) -> bool:
        return self.value_size < self.head_size

    def __str__(self) -> str:
        words = f"{'latents' if self.latent else 'heads'} of {self.head_size}"
        if self.window:
            words += f" in a window of {self.window}"
        return f"{words} with sinks" if self.sinks else words


def plain_only(layer: AttentionDescription, strided: bool = False) -> str | None:
    """The refusal of a backend that has ordinary attention alone, perhaps on `strided` pages."""
    if layer.sinks:
        return "has no attention sinks"
    if layer.latent:
        return "has no latent attention"
    if layer.strided and not strided:
        return "can't read pages with gaps between their tokens"
    return None
