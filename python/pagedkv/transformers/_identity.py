"""Names what a model computes, so that a prefix is reused only by the weights that made it.

Stores are keyed by these names. A change to what goes into one makes every stored prefix a miss.
"""

import hashlib
import os
import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import transformers

from pagedkv import InvalidArgument
from pagedkv.transformers._dispatch import routed_name, stock_name
from pagedkv.transformers._members import Members

_PLAIN = (bool, int, float, str, type(None))
# Where a model came from, which differs between machines and changes nothing that it computes.
_ORIGIN = ("name_or_path", "_name_or_path", "_commit_hash", "transformers_version")
_THIS_RUN = secrets.token_hex(16)


def is_plain(value: Any) -> bool:
    if isinstance(value, _PLAIN):
        return True
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list | tuple):
        return False
    for item in value:
        if not isinstance(item, _PLAIN):
            return False
    return bool(value)


def _settings(module: torch.nn.Module) -> str:
    items = [item for item in vars(module).items() if "hook" not in item[0] and is_plain(item[1])]
    return repr([item for item in items if item[0] not in _ORIGIN])


def _configuration(config: Any, **changes: Any) -> object:
    if isinstance(config, set):  # Its order differs between processes.
        return sorted(map(repr, config))
    if not isinstance(config, transformers.PreTrainedConfig):
        return config
    items = sorted((vars(config) | changes).items())
    return [(name, _configuration(value)) for name, value in items if name not in _ORIGIN]


def _parts(value: Any) -> Iterator[Any]:
    """Takes quantised weights apart, into plain tensors and the settings that go with them."""
    if isinstance(value, list | tuple):
        yield from chain.from_iterable(map(_parts, value))
    elif isinstance(value, torch.Tensor) and value.is_quantized:
        yield value.dequantize()
    elif hasattr(value, "__tensor_flatten__"):
        names, settings = value.__tensor_flatten__()
        yield from _parts([settings, *(getattr(value, name) for name in names)])
    else:
        yield value


def _is_readable(tensor: torch.Tensor) -> bool:
    return type(tensor.data) is torch.Tensor and not tensor.is_meta


def _checksums(tensor: torch.Tensor) -> list[torch.Tensor]:
    """One sum of the raw bits for each row, which costs no more than reading them. As bytes."""
    if tensor.numel() == 0:
        return []
    rows = tensor.detach().contiguous().view(-1, tensor.shape[-1] if tensor.ndim else 1)
    width, offset = rows.shape[1] * rows.itemsize, rows.storage_offset() * rows.itemsize
    words = (torch.int64, torch.int32, torch.int16, torch.uint8)
    word = next(w for w in words if width % w.itemsize == 0 and offset % w.itemsize == 0)
    # A sum is blind to the order of a row and to pairs of signs, so some rows go in whole.
    sample = rows.view(word)[:: max(1, rows.nbytes // 2**14)]
    return [x.contiguous().view(-1).view(torch.uint8) for x in (rows.view(word).sum(dim=1), sample)]


def _fingerprint(parts: Iterator[Any], device: torch.device) -> bytes:
    """Waits for a GPU once, however many tensors there are."""
    digest = hashlib.blake2b()
    sums = [torch.empty(0, dtype=torch.uint8, device=device)]
    for part in parts:
        if not torch.is_tensor(part):
            digest.update(repr(part).encode())
        elif _is_readable(part):
            sums += [x.to(device) for x in _checksums(part)]
        else:  # An address means nothing to another process.
            version = part.is_inference() or part._version
            digest.update(repr((_THIS_RUN, os.getpid(), id(part), version)).encode())
    digest.update(torch.cat(sums).cpu().numpy().data)
    return digest.digest()


def _version(tensor: torch.Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def _weights(members: Members) -> list[torch.Tensor]:
    """The parameters, what adapters have not registered, and the buffers."""
    tensors = list(members.parameters)
    tensors += [x for m in members.adapters for x in vars(m).values() if torch.is_tensor(x)]
    for module in filter(lambda module: module._buffers, members.modules):
        kind = str(vars(module).get("rope_type"))
        if "dynamic" not in kind and "longrope" not in kind:  # Calls rewrite those frequencies.
            tensors += [b for n, b in module.named_buffers(recurse=False) if n.endswith("inv_freq")]
    return tensors + [buffer for name, buffer in members.buffers() if not name.endswith("inv_freq")]


class Checksum:
    """Of the weights. Their values are read, since writes through `.data` leave no other trace."""

    def __init__(self, members: Members) -> None:
        self._tensors = _weights(members)
        self._versions = list(map(_version, self._tensors))
        self.digest = _fingerprint(_parts(self._tensors), members.decoder.device)

    def seems_current(self, members: Members) -> bool:
        """Whether they are the same tensors, and torch has recorded no write to them."""
        tensors = _weights(members)
        same = list(map(id, tensors)) == list(map(id, self._tensors))
        return same and list(map(_version, tensors)) == self._versions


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
    """The state of a decoder at one moment."""

    def __init__(self, members: Members, checksum: Checksum, surroundings: Surroundings) -> None:
        self.members, self.checksum, self.surroundings = members, checksum, surroundings
        self._tracked = [p for p in members.parameters if not p.is_inference()]
        self._outline = self._take_outline()
        self._settings = [(type(module), _settings(module)) for module in members.modules]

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
            digest.update(repr((_THIS_RUN, os.getpid(), hooks)).encode())
        config = self.members.decoder.config
        attention = (routed_name if is_routed else stock_name)(config._attn_implementation)
        configuration = _configuration(config, _attn_implementation_internal=attention)
        digest.update(repr((self._settings, configuration, self.surroundings.autocast)).encode())
        return digest.hexdigest()


def _digest(part: Any) -> bytes:
    if not torch.is_tensor(part):
        return hashlib.sha256(repr(part).encode()).digest()
    if not _is_readable(part):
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
    parts = _parts(list(decoder.state_dict().values()))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        digest = hashlib.sha256(b"".join(pool.map(_digest, parts)))
    members = Members(decoder)
    identity = Identity(members, Checksum(members), Surroundings.now(decoder.device, []))
    digest.update(repr((transformers.__version__, identity.name(is_routed=False))).encode())
    return f"{decoder.config.model_type}-{digest.hexdigest()}"
