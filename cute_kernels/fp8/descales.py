"""What stored values are multiplied by."""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from ..common.access import load_if


class Descale(NamedTuple):
    address: Int64  # of float32 (B, Hkv), or 0 for ones
    sequence_stride: Int64  # in bytes
    head_stride: Int64

    def of(self, sequence: Int32, head: Int32) -> Float32:
        address = self.address + Int64(sequence) * self.sequence_stride + Int64(head) * self.head_stride
        return load_if(self.address != 0, address, Float32(1.0))[0]


class Descales(NamedTuple):
    q: Descale
    k: Descale
    v: Descale
    owners: Int64  # 0, or if the batch is one of pieces, the address of each one's sequence

    def of_scores(self, sequence: Int32, head: Int32) -> Float32:
        owner = self._owner(sequence)
        return self.q.of(owner, head) * self.k.of(owner, head)

    def of_output(self, sequence: Int32, head: Int32) -> Float32:
        return self.v.of(self._owner(sequence), head)

    def _owner(self, sequence: Int32) -> Int32:
        return load_if(self.owners != 0, self.owners + 4 * Int64(sequence), sequence)[0]
