"""Dividing numbers from 0 to 2^30."""

from typing import NamedTuple

from cutlass import Int32, Int64, Uint32, Uint64


class Divisor(NamedTuple):
    """Divides by multiplying. `divisor` in torch-ext/attention/exact/arguments.py makes the fields."""

    value: Int64
    multiplier: Int64  # 0 makes every quotient 0
    shift: Int64

    def quotient(self, number: Int32) -> Int32:
        return Int32(Uint64(Uint32(number)) * Uint64(Uint32(self.multiplier)) >> Uint64(self.shift))

    def split(self, number: Int32) -> tuple[Int32, Int32]:
        quotient = self.quotient(number)
        return quotient, number - quotient * Int32(self.value)


def divide(number: Int32, by: Int32 | int) -> Int32:
    """Unsigned, which spares the corrections for a sign."""
    return Int32(Uint32(number) // Uint32(by))


def divide_up(number: Int32, by: Int32 | int) -> Int32:
    return divide(number + (by - 1), by)
