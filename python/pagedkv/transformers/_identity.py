"""Names what a model computes, so that a prefix is reused only by the weights that made it.

Stores are keyed by these names. A change to what goes into one makes every stored prefix a miss.
"""

import functools
import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from pagedkv import InvalidArgument
from pagedkv.transformers._checksum import Checksum, is_readable, parts_of, this_process
from pagedkv.transformers._dispatch import routed_name, stock_name
from pagedkv.transformers._members import Members

_PLAIN = (bool, int, float, str, type(None))
_CONTAINERS = (dict, list, tuple)
# Where a model came from, which differs between machines and changes nothing that it computes.
_ORIGIN = ("name_or_path", "_name_or_path", "_commit_hash", "transformers_version")


def is_plain(value: Any) -> bool:
    if not isinstance(value, _CONTAINERS):
        return isinstance(value, _PLAIN)
    for item in value.values() if isinstance(value, dict) else value:
        if not isinstance(item, _PLAIN):
            return False
    return bool(value)


@functools.lru_cache(maxsize=1024)
def _setting_names(attributes: tuple[str, ...]) -> list[str]:
    return [name for name in attributes if "hook" not in name and name not in _ORIGIN]


def _settings(module: torch.nn.Module, ignores_none: bool = False) -> str:
    values = vars(module)
    if ignores_none:
        values = {name: value for name, value in values.items() if value is not None}
    return repr([(n, values[n]) for n in _setting_names(tuple(values)) if is_plain(values[n])])


def _configuration(config: Any, **changes: Any) -> object:
    if isinstance(config, set):  # Its order differs between processes.
        return sorted(map(repr, config))
    if not isinstance(config, transformers.PreTrainedConfig):
        return config
    items = sorted((vars(config) | changes).items())
    return [(name, _configuration(value)) for name, value in items if name not in _ORIGIN]


@dataclass(frozen=True)
class Surroundings:
    """What a call is subject to besides the model."""

    autocast: torch.dtype | None
    hooks: list[int]

    @staticmethod
    def now(device: torch.device, hooks: list[int]) -> "Surroundings":
        is_on = torch.is_autocast_enabled(device.type)
        return Surroundings(torch.get_autocast_dtype(device.type) if is_on else None, hooks)


class Identity:
    """The state of a decoder at one moment.

    `ignores_none` is for a multimodal model, whose first call replaces some None with a tensor.
    """

    def __init__(
        self,
        members: Members,
        checksum: Checksum,
        surroundings: Surroundings,
        ignores_none: bool = False,
    ) -> None:
        self.members, self.checksum, self.surroundings = members, checksum, surroundings
        self._tracked = [p for p in members.parameters if not p.is_inference()]
        self._outline = self._take_outline()
        self._settings = [(type(each), _settings(each, ignores_none)) for each in members.modules]

    def _take_outline(self) -> object:
        return (
            [tensor._version for tensor in self._tracked],
            [_settings(module) for module in self.members.adapters],
            self.members.decoder.training,
        )

    def holds(self) -> bool:
        """Whether the decoder still looks the same. Cheap enough to ask for every token."""
        return self.members.are_current() and self._take_outline() == self._outline

    def name(self, *, is_routed: bool = True) -> str:
        """Scopes name attention as a served call finds it, and model ids as the user set it."""
        digest = hashlib.blake2b(self.checksum.digest, digest_size=16)
        if hooks := self.surroundings.hooks:
            digest.update(repr((*this_process(), hooks)).encode())
        config = self.members.decoder.config
        attention = (routed_name if is_routed else stock_name)(config._attn_implementation)
        configuration = _configuration(config, _attn_implementation_internal=attention)
        digest.update(repr((self._settings, configuration, self.surroundings.autocast)).encode())
        return digest.hexdigest()


def digest_of(part: Any) -> bytes:
    if isinstance(part, list | tuple) and not is_plain(part):
        return hashlib.sha256(b"".join(map(digest_of, part))).digest()
    if not torch.is_tensor(part):
        return hashlib.sha256(repr(part).encode()).digest()
    if not is_readable(part):
        raise InvalidArgument(
            f"a weight of type {type(part).__name__} on {part.device} cannot be read, so no other "
            "process could tell that it has the same model; leave out `stores`"
        )
    digest = hashlib.sha256(repr((part.dtype, tuple(part.shape))).encode())
    if part.numel():
        digest.update(part.detach().contiguous().view(-1).view(torch.uint8).cpu().numpy().data)
    return digest.digest()


def model_id(decoder: Any) -> str:
    """The same in every process that has this model. Unlike a scope, it covers every bit."""
    # Some quantised layers show their weights only in the state dict.
    parts = parts_of(list(decoder.state_dict().values()))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        digest = hashlib.sha256(b"".join(pool.map(digest_of, parts)))
    members = Members(decoder)
    identity = Identity(members, Checksum(members), Surroundings.now(decoder.device, []))
    digest.update(repr((transformers.__version__, identity.name(is_routed=False))).encode())
    return f"{decoder.config.model_type}-{digest.hexdigest()}"
