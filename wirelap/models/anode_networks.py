"""One set of weights on anodes that are wired differently.

A network is built for one map, and a user's class may use that map in any way. So each anode gets
a network of its own, built by the same call, and all of them are handed the first one's parameters.
Training, `evaluate` and `predict` call their networks through this.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from wirelap.configs.training import TrainingConfig
from wirelap.data.anodes import Anodes
from wirelap.errors import InputError
from wirelap.models.networks import KINDS, build_network
from wirelap.models.own_classes import running


class AnodeNetworks(nn.Module):
    """Maps frames `(B, tags, C, T)` to logits `(B, 1, C, T)`, both in dicts by the anode's name.

    Only `first`, the first anode's network, is a submodule, so the optimiser, DDP and the
    checkpoint see one plain network. The others also share those of its stored buffers that start
    out equal, such as batch norm's statistics. Buffers that start out different describe the map.

    Args:
        own: the user's class, if it is not to be imported by the config's name for it.
        kept: how many of the other networks stay built; by default all.
    """

    def __init__(
        self,
        anodes: Anodes,
        config: TrainingConfig,
        own: Callable[..., nn.Module] | None = None,
        kept: int | None = None,
    ) -> None:
        super().__init__()
        self.anodes, self._config, self._own, self._kept = anodes, config, own, kept
        self.first = self._build(anodes.first)
        self._started = {name: value.clone() for name, value in _stored_buffers(self.first).items()}
        self._others: dict[str, tuple[nn.Module, list[str]]] = {}

    def _build(self, anode: str) -> nn.Module:
        cells, config = self.anodes.cells(anode), self._config
        # From one seed, so that random buffers start out equal.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            return build_network(cells, len(config.data.inputs), config.model, self._own)

    def on(self, anode: str) -> nn.Module:
        """The network of one anode, with the weights, the device and the mode of the first."""
        if anode == self.anodes.first:
            return self.first
        if anode not in self._others:
            if len(self._others) == self._kept:
                # Events go round the anodes in one order, so the last built is needed latest.
                self._others.popitem()
            network = self._build(anode)
            self._others[anode] = network, self._shared_names(network, anode)
        network, shared = self._others[anode]
        _hand_over(shared, self.first, network)
        return network.to(next(self.parameters()).device).train(self.training)

    def _shared_names(self, network: nn.Module, anode: str) -> list[str]:
        ours, theirs = (
            {name: tuple(value.shape) for name, value in n.named_parameters(remove_duplicate=False)}
            for n in (self.first, network)
        )
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise InputError(
                    f"{type(network).__name__}: its parameter {name} has the shape "
                    f"{ours.get(name)} on anode {self.anodes.first} and {theirs.get(name)} on "
                    f"{anode}, so they cannot share it; set `anodes` to some that are wired alike"
                )
        buffers, started = _stored_buffers(network), self._started
        return [*ours, *(n for n in buffers if n in started and buffers[n].equal(started[n]))]

    def forward(self, frames: dict[str, Tensor]) -> dict[str, Tensor]:
        return {anode: self._logits(anode, frame) for anode, frame in frames.items()}

    def _logits(self, anode: str, frame: Tensor) -> Tensor:
        network = self.on(anode)
        call = f"{type(network).__name__} on a frame of shape {tuple(frame.shape)}"
        with nullcontext() if type(network) in KINDS.values() else running(call):
            logits = network(frame)
        wanted = (len(frame), 1, *frame.shape[2:])
        if not isinstance(logits, Tensor) or logits.shape != wanted:
            given = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise InputError(f"{call} must return logits of shape {wanted}, not {given}")
        if network is not self.first:  # It may have put a new tensor in a buffer's place.
            _hand_over(self._others[anode][1], network, self.first)
        return logits


def _stored_buffers(network: nn.Module) -> dict[str, Tensor]:
    """The buffers that are in the `state_dict`."""
    state, buffers = (
        network.state_dict(),
        network.named_buffers(remove_duplicate=False),
    )
    return {name: value.to_dense() for name, value in buffers if name in state}


def _hand_over(names: Iterable[str], source: nn.Module, target: nn.Module) -> None:
    """Make these parameters and buffers of `target` the very tensors that `source` has."""
    for name in names:
        path, _, last = name.rpartition(".")
        setattr(target.get_submodule(path), last, getattr(source.get_submodule(path), last))
