// The operators on CUDA. This needs no CUDA header, and a build without nvcc has it too.
// `call` names the operator in messages. It must be a string literal, because a kernel's fault is
// reported after the operator has returned.
#pragma once

#include <span>
#include <string_view>

#include "pagedkv/device.h"
#include "pagedkv/tensor.h"
#include "plan/ops/move.h"
#include "plan/ops/route.h"

namespace pagedkv::cuda {

/// The first step of an operator.
/// Errors: InvalidArgument if GPU `device` cannot be used, or has a fault to report.
void begin_operator(std::string_view call, int device);

void synchronize_operators(int device, Stream stream);

/// Where GPU `device` can address the data of a checked view of host memory; null unless pinned.
void* pinned_address(const TensorView& view, int device);

/// Enqueues the move of `parts` along `route`. Its lists on the host have been checked as far as
/// they can be, and are uploaded.
void run_move(std::string_view call, std::span<MovePart> parts, const Route& route, int device,
              Stream stream);

/// Copies blocks to or from host memory that is not pinned, which no kernel can address. `move` has
/// been checked, and each of its runs is one row of bytes.
void run_transfer(std::string_view call, const Move& move, int device, Stream stream);

/// `merge_states`, for checked arguments.
void run_merge(std::span<const TensorView> outs, std::span<const TensorView> lses,
               const MutableTensorView& out, const MutableTensorView& lse, Stream stream);

}  // namespace pagedkv::cuda
