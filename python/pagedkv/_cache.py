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
    """What `Cache.stats` returns. The used, cached and free bytes add up to a constant.

    Attributes:
        page_size: The tokens in a page.
        used_bytes: Held by live sequences and open steps. Shared pages count once.
        cached_bytes: Kept only for reuse.
        free_bytes: The rest of the budget.
        spilled_bytes: Held like `used_bytes`, but past the budget, in the spill file.
        lookup_tokens: Prompt tokens given to `Cache.sequence` so far.
        hit_tokens: Those of them that were reused.
        evicted_pages: Cached pages given up for lack of room.
        store_errors: Failed calls to stores, damaged records and dropped writes.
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
        layers: The attention layers, in order.
        memory: The budget for pages and states, in bytes or as text such as "4GiB". The CPU
            touches it only as it is used, and warns if the process may not use that much; a GPU
            reserves it all at once.
        states: The recurrent tensors that each sequence has.
        page_size: The tokens in a page. Multiples of 32 are the fastest.
        rewind: Keeps the keys and snapshots of this many tokens before a sequence's greatest
            length. Windows and chunks can go back that far. States can go only to a position that
            has a snapshot, which after a hit may be its end alone.
        device: "cpu"; "cuda:N", or "cuda" for torch's current GPU; or "external", to do only the
            bookkeeping for tensors that the caller owns. A `torch.device` will do.
        threads: The size of a pool for this cache alone. By default it runs on torch's threads if
            torch has been imported and they are within the CPU quota, and otherwise on a shared
            pool with a thread for each CPU that the process may use.
        spill: Lets live sequences grow past `memory`, into a file.
        model_id: Names the weights and the shard, and must change whenever they do. Records carry
            it, and are used only by a cache with the same one.
        stores: Where committed prefixes go in the background, and where `sequence` looks, in this
            order, for a longer hit than memory has. They need a `model_id`.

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
        """A new sequence, which starts with the longest reusable prefix of `tokens`.

        The hit is at most `limit` long and never includes the last token; `len()` tells how far it
        goes. Prefixes are shared only within one `scope`, such as a tenant or an adapter. A store
        that fails is a counted miss. With `stores=False` it looks in memory only, and so never
        waits. Raises InvalidArgument for a negative `limit`.
        """
        return self._core.sequence(tokens, scope, limit, stores)

    def match(self, tokens: _Ints, *, scope: str | None = None) -> int:
        """The length of the hit that memory holds now.

        It pins nothing, counts nothing and asks no store.
        """
        return self._core.match(tokens, scope)

    def prefetch(self, tokens: _Ints, *, scope: str | None = None) -> Prefetch:
        """Starts to bring the hit that the stores have into cached pages, and returns at once.

        It takes only memory that no sequence holds, and gives it up to any step that needs it.
        """
        return self._core.prefetch(tokens, scope)

    def load(self, path: str | os.PathLike[str]) -> Sequence:
        """The sequence that `Sequence.save` wrote. It shares whatever prefix is resident.

        Raises IoError, OutOfPages, or BadRecord for a file that is damaged, cut short, foreign, of
        a newer version or from another model.
        """
        return self._core.load(path)

    def flush(self) -> None:
        """Waits until all that is committed is in the stores, or counted in `store_errors`."""
        self._core.flush()

    def last_store_error(self) -> str | None:
        """Why `store_errors` last rose, or None if it never has."""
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
        """Reserves pages for the whole batch, or raises OutOfPages and reserves none.

        Args:
            batch: Maps each sequence to a count of new tokens, or to their ids. Only tokens with
                ids can be reused.
            parents: Makes a sequence's new tokens a tree: the index of each one's parent, or -1.
            bidirectional: Maps a sequence to (start, stop) ranges of indexes into its new tokens.
                A token in one sees up to the range's last token, within its chunk. No hit, rewind
                point or accepted path ends inside a range. Give such tokens ids that no causal
                token has, as an image's are.
            per_token: Reserves a snapshot of the states for each new token.
            stream: On a GPU, where the step's calls enqueue their work: a `torch.cuda.Stream`, an
                object with `__cuda_stream__`, or a `cudaStream_t` as an integer. By default torch's
                current stream, or without torch the default stream.

        Raises:
            InvalidArgument: For an empty batch, or a sequence that is closed, foreign or in another
                open step; for ranges that overlap, in a tree that branches or on device "external".
            IoError: If the disk has no room for pages that spill.
        """
        handle = stream_of_step(stream, self._gpu)
        return self._core.step(batch, parents, bidirectional, per_token, handle, stream)

    def fits(self, batch: Mapping[Sequence, int | _Ints], *, per_token: bool = False) -> bool:
        """Whether `step` would find its pages now.

        Raises InvalidArgument as `step` does, but it only counts token ids.
        """
        return self._core.fits(batch, per_token)

    def drop_cached(self) -> None:
        """Forgets what is kept only for reuse, and gives its memory back to the system."""
        self._core.drop_cached()

    @property
    def page_count(self) -> int:
        """For device "external": the pages that the caller's tensors must have room for.

        Raises InvalidArgument on any other device.
        """
        return self._core.page_count()

    def stats(self) -> Stats:
        """How the memory is used, and how much has been reused, all from one moment."""
        return Stats(**self._core.stats())
