"""Counts the calls of each attention kernel, so that a test knows which one it has tested."""

import collections

import pytest
from vllm import _custom_ops

from pagedkv import ops


def count_kernel_calls(patch):
    calls = collections.Counter()

    def count(side, module, name):
        kernel = getattr(module, name)

        def counted(*arguments, **options):
            calls[side] += 1
            return kernel(*arguments, **options)

        patch.setattr(module, name, counted)

    count("pagedkv", ops, "packed_attention")
    count("pagedkv", ops, "paged_attention")
    count("vllm", _custom_ops, "cpu_attention_with_kv_cache")
    return calls


class CountingWorker:
    """For `worker_extension_cls`: the same in a worker's own process."""

    def start_counting(self):
        self.calls = count_kernel_calls(pytest.MonkeyPatch())

    def counted(self):
        return dict(self.calls)
