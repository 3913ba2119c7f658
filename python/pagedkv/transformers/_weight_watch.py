"""Notices that a model's weights have changed since its formats were measured."""

import logging

from pagedkv.transformers._members import Members


class WeightWatch:
    """Says once that the formats were measured on other weights than the model now has."""

    def __init__(self, members: Members) -> None:
        self._measured = self._versions(members)

    @staticmethod
    def _versions(members: Members) -> set[tuple[int, int]]:
        return {(id(each), each._version) for each in members.parameters if not each.is_inference()}

    def check(self, members: Members) -> None:
        if self._measured and not self._measured <= self._versions(members):
            self._measured = set()
            logging.getLogger("pagedkv").warning(
                "pagedkv measured its formats on weights that have changed since. If they changed "
                "much, call enable() again."
            )
