"""The cache. Sequences and steps come straight from the compiled module: their calls are hot."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pagedkv import _core
from pagedkv._core import Prefetch, Sequence, Step
from pagedkv._cuda import gpu_of, stream_of_step
from pagedkv._errors import InvalidArgument
from pagedkv._exit import worker_exit
from pagedkv._layers import Layer, State
from pagedkv._sizes import parse_size, warn_above_memory_limit
from pagedkv._spill import Spill, resolve_spill
from pagedkv._store_calls import for_cache
from pagedkv._stores import Store
from pagedkv._threads import default_threads

_T = TypeVar("_T")
_Ints = Iterable[Any]  # A list, an array or a tensor of integers.


@dataclass(frozen=True)
class Stats:
    """A cache's use of memory, and its counters. `Cache.stats` returns it.

    `used_bytes`, `cached_bytes` and `free_bytes` add up to a constant.

    Attributes:
        page_size: The number of tokens in a page.
        used_bytes: The bytes that live sequences and open steps hold. A shared page counts once.
        cached_bytes: The bytes that are kept only for reuse, and can be evicted.
        free_bytes: The rest of the budget.
        spilled_bytes: The bytes that live sequences and open steps hold in the spill file.
        lookup_tokens: The number of prompt tokens given to `Cache.sequence` so far.
        hit_tokens: How many of `lookup_tokens` were reused.
        evicted_pages: The number of cached pages that were evicted to make room.
        store_errors: The number of failed calls to stores, damaged records and dropped writes.
    """

    page_size: int
    used_bytes: int
    cached_bytes: int
    free_bytes: int
    spilled_bytes: int
    lookup_tokens: int
    hit_tokens: int
    evicted_pages: int
    store_errors: int


def _list_of(kind: type[_T], values: Iterable[_T], name: str) -> list[_T]:
    remedy = f"pass a list of pagedkv.{kind.__name__}"
    if not isinstance(values, Iterable):
        raise InvalidArgument(f"Cache: {name} is of type {type(values).__name__}; {remedy}")
    items = list(values)
    for index, item in enumerate(items):
        if not isinstance(item, kind):
            raise InvalidArgument(f"Cache: {name}[{index}] is {item!r:.60}; {remedy}")
    return items


class Cache:
    """A paged KV cache for one model. Any number of threads may use it at once.

    Args:
        layers: The attention layers, in the model's order.
        memory: The budget for pages and states, in bytes or as text such as "4GiB". The CPU
            touches it only as it is used, and warns if the process may not use that much; a GPU
            reserves it all at once.
        states: The recurrent tensors that each sequence has.
        page_size: The number of tokens in a page. Multiples of 32 are the fastest.
        rewind: How many tokens a sequence can go back from its greatest length so far. It matters
            for layers with a window or a chunk, which release older keys, and for states. A state
            can go back only to a position that has a snapshot; after a prefix hit, that may be
            only the end of the hit.
        device: Where the pages are: "cpu"; "cuda:N", or "cuda" for torch's current GPU; or
            "external", where the caller owns the tensors and pagedkv only assigns page ids. A
            `torch.device` is accepted too.
        threads: The size of a thread pool for this cache alone. By default it runs on torch's
            threads if torch has been imported and they are within the CPU quota, and otherwise on
            a shared pool with a thread for each CPU that the process may use.
        model_id: Names the weights and the shard, and must change whenever they do. Saved
            sequences and stored prefixes carry it, and only a cache with the same one uses them.
        spill: Lets live sequences grow past `memory`, into a file. Without it, `memory` is a hard
            limit.
        stores: Committed prefixes are written to these in the background. `sequence` looks in them,
            in this order, for a longer prefix than memory has. They need a `model_id`.

    Raises:
        InvalidArgument: For a bad option, a budget too small for one token, or a GPU that cannot be
            used. In a child process, every call on a cache from before the fork raises it too.
        IoError: If the spill directory cannot be used.
    """

    def __init__(
        self,
        layers: Iterable[Layer],
        *,
        memory: int | str,
        states: Iterable[State] = (),
        page_size: int = 32,
        rewind: int = 0,
        device: Any = "cpu",
        threads: int | None = None,
        model_id: str | None = None,
        spill: Spill | None = None,
        stores: Iterable[Store] = (),
    ) -> None:
        layers = _list_of(Layer, layers, "layers")
        states = _list_of(State, states, "states")
        stores = _list_of(Store, stores, "stores")  # type: ignore[type-abstract]
        budget = parse_size(memory, "Cache: memory")
        threads, torch_library = default_threads() if threads is None else (threads, None)
        self._gpu = gpu_of(device)
        self._device = str(device) if self._gpu is None else f"cuda:{self._gpu}"
        self._core = _core.Cache(
            layers,
            budget,
            states,
            page_size,
            rewind,
            self._device,
            self._gpu,
            threads,
            torch_library,
            resolve_spill(spill),
            model_id,
            [for_cache(store) for store in stores],
        )
        if self._device == "cpu":
            warn_above_memory_limit(budget)
        if stores:
            worker_exit.watch()
        self._layers, self._states = tuple(layers), tuple(states)
        self._summary = f"{len(layers)} layers and {len(states)} states, memory={memory!r}"

    def __repr__(self) -> str:
        return f"<pagedkv.Cache of {self._summary}, device={self._device!r}>"

    def sequence(
        self,
        tokens: _Ints | None = None,
        *,
        scope: str | None = None,
        limit: int | None = None,
        stores: bool = True,
    ) -> Sequence:
        """Returns a new sequence, which starts with the longest reusable prefix of `tokens`.

        Its `len()` is the number of tokens reused, which never include the prompt's last one. A
        store that fails is a miss, and counts in `store_errors`.

        Args:
            tokens: The ids of the prompt. Without them the sequence is empty.
            scope: Prefixes are shared only within one scope, such as a tenant or an adapter.
            limit: The most tokens to reuse. By default there is no limit.
            stores: With False, the call looks in memory only, and so never waits for a store.

        Raises:
            InvalidArgument: For a negative `limit`.
        """
        return self._core.sequence(tokens, scope, limit, stores)

    def match(self, tokens: _Ints, *, scope: str | None = None) -> int:
        """Returns how many tokens of a prompt `sequence` would reuse from memory now.

        It holds no pages, changes no counter and asks no store.

        Args:
            tokens: The ids of the prompt.
            scope: The scope to look in, as for `sequence`.
        """
        return self._core.match(tokens, scope)

    def prefetch(self, tokens: _Ints, *, scope: str | None = None) -> Prefetch:
        """Starts to load the longest stored prefix of a prompt into memory, and returns at once.

        It takes only memory that no sequence holds, and gives it up to any step that needs it.

        Args:
            tokens: The ids of the prompt.
            scope: The scope to look in, as for `sequence`.
        """
        return self._core.prefetch(tokens, scope)

    def load(self, path: str | os.PathLike[str]) -> Sequence:
        """Returns the sequence that `Sequence.save` wrote to `path`.

        It shares the pages in memory that hold the same bytes.

        Raises:
            IoError: If the file cannot be read.
            BadRecord: For a file that is damaged, cut short, no record, of a newer version or from
                another model.
            OutOfPages: If the sequence does not fit.
        """
        return self._core.load(path)

    def flush(self) -> None:
        """Waits until all that is committed is in the stores, or counted in `store_errors`."""
        self._core.flush()

    def last_store_error(self) -> str | None:
        """Returns the message of the latest failure that `store_errors` counted, or None."""
        return self._core.last_store_error()

    def step(
        self,
        batch: Mapping[Sequence, int | _Ints],
        *,
        parents: Mapping[Sequence, _Ints] | None = None,
        bidirectional: Mapping[Sequence, Iterable[Iterable[int]]] | None = None,
        per_token: bool = False,
        stream: Any = None,
    ) -> Step:
        """Opens a step that appends new tokens. It reserves pages for all of them, or for none.

        Args:
            batch: Maps each sequence to a count of new tokens, or to their ids. Only tokens with
                ids can be reused by other sequences.
            parents: Makes a sequence's new tokens a tree. It maps the sequence to the index of each
                token's parent, which is an earlier token or -1 for a root.
            bidirectional: Maps a sequence to (start, stop) ranges of indexes into its new tokens.
                A token in a range also sees the range's later tokens, within the layer's chunk. A
                prefix hit, a rewind point or an accepted path never ends inside a range. Give such
                tokens ids that no causal token has, such as ids derived from an image's digest.
            per_token: Reserves a snapshot of the states for each new token, so that a commit can
                end at any of them.
            stream: On a GPU, where the step's calls enqueue their work: a `torch.cuda.Stream`, an
                object with `__cuda_stream__`, or a `cudaStream_t` as an integer. By default torch's
                current stream, or without torch the default stream.

        Raises:
            OutOfPages: If the batch does not fit, even with every cached page evicted.
            InvalidArgument: For an empty batch, or a sequence that is closed, from another cache or
                in another open step. Also for bidirectional ranges that overlap, are in a tree that
                branches, or are on device "external".
            IoError: If the disk has no room for pages that spill.
        """
        handle = stream_of_step(stream, self._gpu)
        return self._core.step(batch, parents, bidirectional, per_token, handle, stream)

    def fits(self, batch: Mapping[Sequence, int | _Ints], *, per_token: bool = False) -> bool:
        """Returns whether `step` would find its pages now.

        Args:
            batch: The batch, as for `step`. Token ids are only counted, and not checked.
            per_token: Whether the step would be a `per_token` one.

        Raises:
            InvalidArgument: For a bad batch, as `step` does.
        """
        return self._core.fits(batch, per_token)

    def drop_cached(self) -> None:
        """Forgets the pages that are kept only for reuse, and gives their memory to the system."""
        self._core.drop_cached()

    @property
    def page_count(self) -> int:
        """The number of pages that the caller's tensors must have room for, on device "external".

        Raises:
            InvalidArgument: On any other device.
        """
        return self._core.page_count()

    def stats(self) -> Stats:
        """Returns the use of memory and the counters, all from one moment."""
        return Stats(**self._core.stats())
