#include "backend/cuda/attention/tensor_cores.cuh"

namespace pagedkv::cuda {

template void launch_tensor_attention<Operands::kBFloat16>(const AttentionCall&, int, bool, int64_t,
                                                           cudaStream_t);

}  // namespace pagedkv::cuda
