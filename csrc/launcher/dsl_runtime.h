#pragma once

#include <cuda.h>

namespace attention {

// The first error that this thread's tensor maps have met since the last call. No kernel is launched while one stands.
CUresult take_tensor_map_error();

}  // namespace attention
