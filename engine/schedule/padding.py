"""The padded batcher's ladder.

On a GPU a step's rows are padded up to one of a fixed set of sizes. Those are the sizes whose
kernels were checked at start-up, and the ones captured as CUDA graphs.
"""

from bisect import bisect_left


class Ladder:
    """1, 8, multiples of 16 up to 128, then four rungs to each doubling, and eight from 1,024 on.

    A tensor core takes 8 rows in the time of one, but one row's norms can join its products.
    Without tensor cores, the rungs between count too.
    """

    def __init__(self, most: int, tensor_cores: bool = True) -> None:
        self.sizes = [1, 8, 16] if tensor_cores else [1, 2, 4, 8, 16]
        while (size := self.sizes[-1]) < most:
            doubling = 1 << (size.bit_length() - 1)
            self.sizes.append(size + max(16, doubling // (4 if size < 1024 else 8)))
        self.sizes = self.up_to(most)

    def pad(self, rows: int) -> int:
        return self.sizes[bisect_left(self.sizes, rows)]

    def up_to(self, rows: int) -> list[int]:
        """The sizes that as many as `rows` rows can be padded to."""
        return self.sizes[: bisect_left(self.sizes, rows) + 1]
