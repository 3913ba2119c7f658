"""A checksum of a decoder's weights that costs little more than reading them.

Stores are keyed by it. A change to what goes into it makes every stored prefix a miss.
"""

import hashlib
import os
import secrets
from collections.abc import Iterator
from typing import Any

import torch

from pagedkv.transformers._members import Members

_THIS_RUN = secrets.token_hex(16)
_WORDS = ((8, torch.int64), (4, torch.int32), (2, torch.int16), (1, torch.uint8))
_SAMPLE_BYTES = 2**14


def this_process() -> tuple[str, int]:
    """Goes with whatever means nothing to another process, such as an address."""
    return _THIS_RUN, os.getpid()


def parts_of(values: Any) -> Iterator[Any]:
    """Takes quantised weights apart, into plain tensors and the settings that go with them."""
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from parts_of(value)
        elif isinstance(value, torch.Tensor) and value.is_quantized:
            yield value.dequantize()
        elif hasattr(value, "__tensor_flatten__"):
            names, settings = value.__tensor_flatten__()
            yield from parts_of([settings, *(getattr(value, name) for name in names)])
        else:
            yield value


def is_readable(tensor: torch.Tensor) -> bool:
    return type(tensor.data) is torch.Tensor and not tensor.is_meta


def _as_words(tensor: torch.Tensor) -> torch.Tensor:
    """Its raw bits, as rows of the widest integers that fit."""
    rows = tensor.data.contiguous()
    if rows.ndim != 2 or rows.shape[1] == 1:
        rows = rows.view(-1, rows.shape[-1] if rows.ndim else 1)
    alignment = (rows.shape[1] | int(rows.storage_offset())) * rows.itemsize
    return rows.view(next(word for size, word in _WORDS if alignment % size == 0))


def _summary(parts: Iterator[Any], device: torch.device) -> bytes:
    """The sum of each row. It is blind to order and to pairs of signs, so some rows go in whole."""
    others, matrices = [], []
    for part in parts:
        if not isinstance(part, torch.Tensor):
            others.append(repr(part))
        elif not is_readable(part):
            others.append(repr((*this_process(), id(part), part.is_inference() or part._version)))
        elif part.numel():
            matrices.append(_as_words(part))
    # The sums come in a row, since they push the interpreter's own data out of the CPU's caches.
    sums = [words.sum(dim=1) for words in matrices]
    samples = [words[:: max(1, words.nbytes // _SAMPLE_BYTES)] for words in matrices]
    pieces = [piece for pair in zip(sums, samples, strict=True) for piece in pair]
    if device.type != "cpu" and pieces:  # It waits once, however many tensors there are.
        pieces = [torch.cat([x.contiguous().view(-1).view(torch.uint8).to(device) for x in pieces])]
    return b"".join(["".join(others).encode(), *(x.cpu().numpy().tobytes() for x in pieces)])


def _weights(members: Members) -> list[torch.Tensor]:
    """The parameters, what adapters have not registered, and the buffers."""
    tensors = list(members.parameters)
    tensors += [x for m in members.adapters for x in vars(m).values() if torch.is_tensor(x)]
    for module in filter(lambda module: module._buffers, members.modules):
        kind = str(vars(module).get("rope_type"))
        if "dynamic" not in kind and "longrope" not in kind:  # Calls rewrite those frequencies.
            tensors += [b for n, b in module.named_buffers(recurse=False) if n.endswith("inv_freq")]
    return tensors + [buffer for name, buffer in members.buffers() if not name.endswith("inv_freq")]


def _versions(tensors: list[torch.Tensor]) -> list[tuple[int, int]]:
    return [(id(tensor), -1 if tensor.is_inference() else tensor._version) for tensor in tensors]


class Checksum:
    """The values themselves are read, since writes through `.data` leave no other trace."""

    def __init__(self, members: Members, earlier: "Checksum | None" = None) -> None:
        self._tensors = _weights(members)  # They are held so that their ids stay theirs.
        self._versions = _versions(self._tensors)
        self._summary = _summary(parts_of(self._tensors), members.decoder.device)
        if earlier is not None and earlier._summary == self._summary:
            self.digest: bytes = earlier.digest  # Comparing is far faster than hashing.
        else:
            self.digest = hashlib.blake2b(self._summary).digest()

    def seems_current(self, members: Members) -> bool:
        """Whether they are the same tensors, and torch has recorded no write to them."""
        return _versions(_weights(members)) == self._versions


def current_checksum(members: Members, earlier: Checksum | None, frozen: bool) -> Checksum:
    """Frozen weights are read again only after a write that torch has recorded."""
    if earlier is not None and frozen and earlier.seems_current(members):
        return earlier
    return Checksum(members, earlier)
