"""Linear attention (Katharopoulos et al., 2020), and the transformer layers made of it."""

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, pad

_EPSILON = 1e-6
_CHUNK = 64


def feature_map(values: Tensor) -> Tensor:
    """Make queries and keys positive, so that their products can stand for similarities."""
    return elu(values) + 1


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Average `(..., token, feature)` values by similarity, in time linear in the tokens."""
    return _normalised(feature_map(queries) @ (feature_map(keys).mT @ _with_ones(values)))


def attend_causally(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Let each token attend to those up to it: directly in chunks, and by sums beyond them."""
    count = queries.shape[-2]
    queries, keys, values = (
        pad(tensor, (0, 0, 0, -count % _CHUNK)).unflatten(-2, (-1, _CHUNK))
        for tensor in (feature_map(queries), feature_map(keys), _with_ones(values))
    )
    sums = (keys.mT @ values).float()
    earlier = (sums.cumsum(-3) - sums).to(queries.dtype)
    result = (queries @ keys.mT).tril() @ values + queries @ earlier
    return _normalised(result.flatten(-3, -2)[..., :count, :])


def attend_to_next(query: Tensor, key: Tensor, value: Tensor, sums: list[Tensor]) -> Tensor:
    """Give `attend_causally` for one more token. `sums` begins empty, and holds all of the past."""
    if sums:
        sums[0].addcmul_(feature_map(key).mT, _with_ones(value))
    else:
        sums.append(feature_map(key).mT * _with_ones(value))
    return _normalised(feature_map(query) @ sums[0])


def _with_ones(values: Tensor) -> Tensor:
    return pad(values, (0, 1), value=1.0)


def _normalised(sums: Tensor) -> Tensor:
    return sums[..., :-1] / (sums[..., -1:] + _EPSILON)


class Attention(nn.Module):
    """Several heads of linear attention."""

    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self._heads, self._causal = heads, causal
        self.query, self.key, self.value, self.second = (nn.Linear(width, width) for _ in range(4))

    def forward(self, tokens: Tensor, memory: Tensor, sums: list[Tensor] | None = None) -> Tensor:
        """Let `(batch, token, width)` attend to `memory`. With `sums`, each is one new token."""
        parts = self.query(tokens), self.key(memory), self.value(memory)
        query, key, value = (
            part.unflatten(-1, (self._heads, -1)).transpose(1, 2) for part in parts
        )
        if sums is None:
            mixed = (attend_causally if self._causal else attend)(query, key, value)
        else:
            mixed = attend_to_next(query, key, value, sums)
        result: Tensor = self.second(mixed.transpose(1, 2).flatten(2))
        return result


class Layer(nn.Module):
    """Self-attention, attention to an encoder's memory if there is one, and a feed-forward block.

    The thesis's layers have dropout, and normalise after each part. Ours normalise before.
    """

    def __init__(
        self, width: int, heads: int, paper: bool, *, decodes: bool = False, causal: bool = False
    ) -> None:
        super().__init__()
        self._paper, hidden = paper, width * (4 if paper else 2)
        self.own = Attention(width, heads, causal)
        self.other = Attention(width, heads, False) if decodes else None
        self.first, self.second = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 + decodes))
        self.dropout = nn.Dropout(0.1 if paper else 0)

    def forward(
        self, tokens: Tensor, memory: Tensor | None = None, sums: list[Tensor] | None = None
    ) -> Tensor:
        """Transform `(batch, token, width)`."""
        other = self.other
        parts = [
            lambda x: self.own(x, x, sums),
            *([lambda x: other(x, memory)] if other else []),
            lambda x: self.second(self.dropout(self.first(x).relu())),
        ]
        for part, norm in zip(parts, self.norms, strict=True):
            tokens = (
                norm(tokens + self.dropout(part(tokens)))
                if self._paper
                else tokens + part(norm(tokens))
            )
        return tokens


def draw_weights(network: nn.Module, generator: torch.Generator) -> None:
    """Draw small weights, smaller ones at the end of each branch, and reset the normalisations."""
    for name, layer in network.named_modules():
        if isinstance(layer, nn.LayerNorm | nn.BatchNorm2d):
            layer.reset_parameters()
        elif isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
            bound = layer.weight[0].numel() ** -0.5 * (
                0.3 if name.endswith(("second", "head")) else 1
            )
            for parameter in layer.parameters():
                nn.init.uniform_(parameter, -bound, bound, generator)
