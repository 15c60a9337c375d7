"""Mixtral: Mistral with experts. The other families with experts are written from this one."""

import functools
from collections.abc import Container, Iterator
from typing import ClassVar

from ... import _ops
from ..._core import Tensor
from .._settings import Settings
from ._architecture import Parameters
from ._llama import Part
from ._mistral import Mistral
from ._parts._experts import Mixture, Stack
from ._parts._gguf import GGUFConfig

MAX_EXPERTS = 2**14


def gguf_expert_names(module: str, router: str, down: str) -> dict[str, str]:
    return {
        f"{module}.{router}": "ffn_gate_inp",
        f"{module}.experts.gate_proj": "ffn_gate_exps.weight",
        f"{module}.experts.up_proj": "ffn_up_exps.weight",
        f"{module}.{down}": "ffn_down_exps.weight",
    }


class Mixtral(Mistral):
    defaults = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    module = "block_sparse_moe"
    router = "gate"
    router_has_bias = False
    normalizes_shares = True
    joined_stacks = "experts.gate_up_proj", "experts.down_proj"
    single_matrices: ClassVar[tuple[str, ...]] = "w1", "w3", "w2"  # each expert's gate, up and down
    # transformers 5 has other names in memory, and saves those on request.
    renamings: ClassVar[dict[str, str]] = {".block_sparse_moe.": ".mlp."}
    gguf_names = {**Mistral.gguf_names, **gguf_expert_names(module, router, joined_stacks[1])}

    def __init__(self, config: Settings, stored: Container[str] = ()) -> None:
        super().__init__(config, stored)
        name = "num_local_experts" if config.get("num_experts") is None else "num_experts"
        self.experts = config.count(name, most=MAX_EXPERTS)
        self.chosen = config.count("num_experts_per_tok", most=self.experts)
        self.expert_width = self.inner_width
        self._mixtures: dict[int, Mixture] = {}

    @classmethod
    def read_gguf(cls, config: GGUFConfig) -> None:
        super().read_gguf(config)
        config.take(
            {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
        )

    def spellings(self, name: str) -> list[str]:
        renamed = functools.reduce(lambda it, pair: it.replace(*pair), self.renamings.items(), name)
        names = [name] if self.is_gguf else dict.fromkeys([name, renamed])
        spell = super().spellings
        return [each for name in names for each in spell(name)]

    def mixture(self, layer: int) -> Mixture | None:
        if layer not in self._mixtures:
            module = self._name(layer, self.module)
            self._mixtures[layer] = Mixture(
                layer=layer,
                count=self.experts,
                chosen=self.chosen,
                router=f"{module}.{self.router}",
                router_has_bias=self.router_has_bias,
                normalizes=self.normalizes_shares,
                stacks=self._stacks(module),
                gate=self._gate,
            )
        return self._mixtures[layer]

    @property
    def token_values(self) -> int:
        return super().token_values + self.chosen * (self.width + 3 * self.expert_width)

    @property
    def gradient_values(self) -> int:
        return self.chosen * (4 * self.width + 16 * self.expert_width)

    def _stacks(self, module: str) -> tuple[Stack, ...]:
        """In whichever form the checkpoint has them."""
        inner, outer = (self.expert_width, self.width), (self.width, self.expert_width)
        gate_up, down = (f"{module}.{name}" for name in self.joined_stacks)
        if self.is_gguf:
            halves = (Stack((f"{module}.experts.{it}_proj",), *inner) for it in ("gate", "up"))
            return *halves, Stack((down,), *outer)
        if self.holds(gate_up) or not self.single_matrices:
            return Stack((gate_up,), 2 * self.expert_width, self.width), Stack((down,), *outer)
        return tuple(
            Stack(
                tuple(f"{module}.experts.{each}.{name}.weight" for each in range(self.experts)),
                *shape,
                is_one_tensor=False,
            )
            for name, shape in zip(self.single_matrices, (inner, inner, outer), strict=True)
        )

    def _gate(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        if up is None:
            return _ops.gated(gate, self.activation)
        return _ops.activate(gate, self.activation, times=up)

    def _feed_forward_parts(self, layer: int) -> Iterator[Part]:
        if not (mixture := self.mixture(layer)):
            yield from super()._feed_forward_parts(layer)
            return
        for name, shape in mixture.shapes():
            yield name.removeprefix(self._name(layer, "")), shape

    def _feed_forward(
        self, parameters: Parameters, layer: int, x: Tensor, addend: Tensor | None
    ) -> Tensor:
        if not (mixture := self.mixture(layer)):
            return super()._feed_forward(parameters, layer, x, addend)
        assert addend is not None
        return parameters.mix(mixture, x, addend=addend, scale=self.residual_scale)
