"""A checkpoint's own head for guessing: a layer that reads a hidden state and the next token, and predicts one more."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import jax.numpy as jnp

from jaxinfer.models.batch import Batch
from jaxinfer.models.block import Block
from jaxinfer.models.blocks import EMBEDDING, Embedding, Head, Hidden
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.layers import Expand, Norm
from jaxinfer.models.weights import Axis, matrix


class _Join(Block):
    """Makes one stream of a token's embedding and the hidden state that came before the token."""

    kind = "mlp"

    def __init__(self, width: int, scope: str, embedding_norm: Norm, hidden_norm: Norm) -> None:
        self.embedding_norm, self.hidden_norm = embedding_norm, hidden_norm
        self.projection = Expand([matrix(scope, Axis("hidden", width), Axis("whole", 2 * width))])
        self.input_width = width

    def __call__(self, hidden: Hidden, state: None, batch: Batch) -> tuple[Hidden, None]:
        earlier = self.hidden_norm(batch.inputs).astype(hidden.residual.dtype)
        joined = jnp.concatenate([self.embedding_norm(hidden.residual), earlier], axis=-1)
        return Hidden(self.projection(joined, batch.live_rows)[0]), None


def mtp_decoder(
    config: ModelConfig, layer: Sequence[Block], norm: Callable[[str], Norm], *, embedding_scope: str = EMBEDDING
) -> Decoder:
    """Around the head's one `layer`, with the model's own embedding and output matrix. `norm` takes a scope."""
    join = _Join(config.hidden_size, "mtp.fc", norm("mtp.pre_fc_norm_embedding"), norm("mtp.pre_fc_norm_hidden"))
    head = Head(config, norm("mtp.norm"), embedding_scope=embedding_scope)
    return with_final_states(Decoder(Embedding(config, scope=embedding_scope), [[join, *layer]], head))


def with_final_states(decoder: Decoder) -> Decoder:
    """The same model, whose blocks leave in `hidden.normed` every row's state for the next guess to start from."""
    head, blocks = decoder.head, list(decoder.blocks)
    layers = [blocks[start:stop] for start, stop in pairwise([0, *decoder.layer_ends])]
    layers[-1].append(head.final_block())
    return Decoder(decoder.embedding, layers, head)
