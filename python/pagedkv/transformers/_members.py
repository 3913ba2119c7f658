"""A decoder's modules and parameters, listed once, since walking them takes milliseconds."""

from itertools import chain
from typing import Any

import torch
from torch.nn.modules import module as torch_module


class Members:
    def __init__(self, decoder: Any) -> None:
        self.decoder = decoder
        self.modules: list[Any] = list(decoder.modules())
        self.parameters: list[torch.Tensor] = list(decoder.parameters())
        # Modules from outside torch and Transformers, such as PEFT's.
        self.adapters = [
            module
            for module in self.modules
            if not type(module).__module__.startswith(("torch.", "transformers."))
        ]
        inside = self.modules[1:]
        self.hooks_before = [module._forward_pre_hooks for module in inside]
        self.hooks_after = [module._forward_hooks for module in inside]
        self.hooks_before.append(torch_module._global_forward_pre_hooks)
        self.hooks_after.append(torch_module._global_forward_hooks)
        self._attributes = [vars(module) for module in inside]
        self._tables = [table for m in self.modules for table in (m._modules, m._parameters)]
        self._ids = self._read_ids()

    def _read_ids(self) -> list[int]:
        return list(map(id, chain.from_iterable(map(dict.values, self._tables))))

    def are_current(self) -> bool:
        return self._read_ids() == self._ids

    def have_hooks(self) -> bool:
        return any(self.hooks_before) or any(self.hooks_after)

    def run_only_stock_code(self) -> bool:
        """Whether no adapter, compiler or replaced `forward` gets to see an activation."""
        if self.adapters or not self.are_current():
            return False
        return not any("forward" in x or "_compiled_call_impl" in x for x in self._attributes)

    def buffers(self) -> list[tuple[str, torch.Tensor]]:
        """In the order of `named_buffers`, each under its own module's name for it."""
        named: dict[int, tuple[str, torch.Tensor]] = {}
        for module in self.modules:
            for name, buffer in module._buffers.items():
                if buffer is not None:
                    named.setdefault(id(buffer), (name, buffer))
        return list(named.values())
