"""Remembers what a multimodal model's towers made of recent images, videos and sounds.

A prefix is found by its embeddings, so without this a tower would run just to show a hit.
"""

import copy
import functools
import hashlib
import threading
from collections import OrderedDict
from typing import Any

import torch
from transformers import PreTrainedModel

from pagedkv.transformers._checksum import Checksum, current_checksum, is_readable
from pagedkv.transformers._compile import has_derivatives, needs_one_graph
from pagedkv.transformers._dispatch import routed
from pagedkv.transformers._hooks import HookGuard, tensors_in
from pagedkv.transformers._identity import Identity, Surroundings, digest_of, is_plain
from pagedkv.transformers._members import Members
from pagedkv.transformers._patch import Invocation, Override

_METHODS = ("get_image_features", "get_video_features", "get_audio_features")


class Results:
    """Holds at most `budget` bytes, and drops what was used longest ago. Callers get copies."""

    def __init__(self, budget: int) -> None:
        self._budget, self._lock = budget, threading.Lock()
        self._held: OrderedDict[bytes, tuple[Any, int]] = OrderedDict()  # With their bytes.

    def get(self, key: bytes) -> Any:
        with self._lock:
            if key not in self._held:
                return None
            self._held.move_to_end(key)
            features, _ = self._held[key]
        return copy.deepcopy(features)

    def put(self, key: bytes, features: Any) -> None:
        storages = [tensor.untyped_storage() for tensor in tensors_in(features)]
        size = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        if not 0 < size <= self._budget:
            return
        kept = copy.deepcopy(features)
        with self._lock:
            self._held[key] = kept, size
            while sum(size for _, size in self._held.values()) > self._budget:
                self._held.popitem(last=False)

    def clear(self) -> None:
        with self._lock:
            self._held.clear()


class FeatureCache:
    def __init__(self, model: Any, decoder: Any, *, budget: int, frozen: bool) -> None:
        self.results = Results(budget)
        self._config, self._frozen = decoder.config, frozen
        holders = [
            module
            for module in model.modules()
            if isinstance(module, PreTrainedModel) and decoder in module.modules()
        ]
        # An outer module only passes the call on to the innermost one.
        self._owners = {name: x for x in holders for name in _METHODS if hasattr(type(x), name)}
        self._checksum: Checksum | None = None

    def overrides(self) -> list[Override]:
        return [
            Override(owner, name, functools.partial(self._serve, owner, name), _must_run)
            for name, owner in self._owners.items()
        ]

    def _serve(self, owner: Any, name: str, invocation: Invocation) -> Any:
        if (key := self._key(owner, name, invocation.named)) is None:
            return invocation.proceed()
        if (features := self.results.get(key)) is None:
            features = invocation.proceed()
            self.results.put(key, features)
        return features

    def _key(self, owner: Any, name: str, named: dict[str, Any]) -> bytes | None:
        """It covers all that the result depends on. None if the tower has to run."""
        members, arguments = Members(owner), sorted(named.items())
        is_watched = HookGuard(members).keys() or any(module.training for module in members.modules)
        if is_watched or not all(_can_digest(value) for _, value in arguments):
            return None
        self._checksum = checksum = current_checksum(members, self._checksum, self._frozen)
        identity = Identity(
            members, checksum, Surroundings.now(owner.device, []), ignores_none=True
        )
        with routed(self._config):  # As in a direct call, whoever calls.
            digest = hashlib.sha256(repr((name, identity.name())).encode())
        for argument, value in arguments:
            digest.update(argument.encode() + digest_of(value))
        return digest.digest()


def _must_run(named: dict[str, Any]) -> bool:
    return has_derivatives() or needs_one_graph()


def _can_digest(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_can_digest, value))
    return is_readable(value) if torch.is_tensor(value) else is_plain(value)
