// The tiles that prefetch nothing, for panels that are already in cache.

#include "gemm/tile.h"

namespace chitu {

template void multiply_tile<float, 0>(int, const Tile<float>&, Prefetch&);
template void multiply_tile<BFloat16, 0>(int, const Tile<BFloat16>&, Prefetch&);

}  // namespace chitu
