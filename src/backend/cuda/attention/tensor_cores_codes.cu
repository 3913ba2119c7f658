#include "backend/cuda/attention/narrow.cuh"
#include "backend/cuda/attention/wide.cuh"

namespace pagedkv::cuda {

template void launch_narrow_attention<Operands::kCodes>(const TensorCall&, int64_t, cudaStream_t);
template void launch_wide_attention<Operands::kCodes>(const TensorCall&, int64_t, cudaStream_t);

// These are here, and not in tiling.cpp, because only a .cu file can include the codecs.
std::optional<Operands> operands_of(Format format) {
  return with_format(format, [](auto known) { return Codec<decltype(known)::value>::kOperands; });
}

float centre_of(Format format) {
  return with_format(format, [](auto known) -> float {
    using AnyCodec = Codec<decltype(known)::value>;
    if constexpr (kWidens<AnyCodec>) {
      return AnyCodec::kCentre;
    } else {
      return 0;
    }
  });
}

}  // namespace pagedkv::cuda
