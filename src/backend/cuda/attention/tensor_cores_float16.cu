#include "backend/cuda/attention/narrow.cuh"
#include "backend/cuda/attention/wide.cuh"

namespace pagedkv::cuda {

template void launch_narrow_attention<Operands::kFloat16>(const TensorCall&, int64_t, cudaStream_t);
template void launch_wide_attention<Operands::kFloat16>(const TensorCall&, int64_t, cudaStream_t);

}  // namespace pagedkv::cuda
