#pragma once

#include <cstdint>

namespace pagedkv {

/// Each includes those before it. `kBaseline` is what the compiler's own flags allow: SSE2 on
/// x86-64, NEON on 64-bit Arm.
enum class InstructionSet : uint8_t { kBaseline, kAvx2, kAvx512, kAvx512Vnni };

/// The widest that this CPU and its operating system can run.
InstructionSet detect_instruction_set();

}  // namespace pagedkv
