#pragma once

#include <cstdint>

#include "launcher/named_fields.h"

namespace attention {

// Divides numbers below 2^31 by a multiplication.
struct Divisor {
  int64_t value, multiplier, shift;
  NAMED_FIELDS(value, multiplier, shift)

  __device__ uint32_t quotient(uint32_t number) const { return __umulhi(2 * number, multiplier) >> uint32_t(shift); }
  __device__ uint32_t remainder(uint32_t number) const { return number - quotient(number) * uint32_t(value); }
};

}  // namespace attention
