"""Reference-counted cache blocks, and the prefix cache over them.

A block is published once the step that fills it for good is scheduled, and no later step writes it
until it is evicted. Its key is a SHA-256 chain over the salt and every token up to its end, so
equal keys mean equal prefixes.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from ...kernels.ops import BLOCK, SCRATCH_BLOCK


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def extend_keys(keys: list[bytes], tokens: Sequence[int], salt: bytes, count: int) -> None:
    """Make `keys` cover the first `count` blocks of `tokens`."""
    for index in range(len(keys), count):
        parent = keys[-1] if keys else hashlib.sha256(b"salt:" + salt).digest()
        block = array("i", tokens[index * BLOCK : (index + 1) * BLOCK])
        keys.append(hashlib.sha256(parent + block.tobytes()).digest())


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._users: dict[int, int] = {}
        self._blank = list(range(SCRATCH_BLOCK + size, SCRATCH_BLOCK, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # published, unused, oldest first
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def free(self) -> int:
        return self.size - self.used

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest published prefix."""
        found = []
        for key in keys:
            if (block := self._by_key.get(key)) is None:
                break
            found.append(block)
        return found

    def free_after_sharing(self, blocks: Iterable[int]) -> int:
        return self.free - sum(block in self._idle for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1

    def take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_key[self._key_of.pop(block)]
        self._users[block] = 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._by_key:
            self._by_key[key] = block
            self._key_of[block] = key

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix's tail is evicted before its head
            self._users[block] -= 1
            if self._users[block] == 0:
                del self._users[block]
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)
