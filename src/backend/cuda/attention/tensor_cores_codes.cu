#include "backend/cuda/attention/tensor_cores.cuh"

namespace pagedkv::cuda {

template void launch_tensor_attention<Operands::kCodes>(const AttentionCall&, int, bool, int64_t,
                                                        cudaStream_t);

// This is here, and not in tiling.cpp, because only a .cu file can include the codecs.
std::optional<Operands> operands_of(Format format) {
  return with_format(format, [](auto known) { return Codec<decltype(known)::value>::kOperands; });
}

}  // namespace pagedkv::cuda
