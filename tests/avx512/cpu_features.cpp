// In place of the library's, so that it offers the emulated kernels.
#include "platform/cpu_features.h"

namespace pagedkv {

InstructionSet detect_instruction_set() { return InstructionSet::kAvx512Vnni; }

}  // namespace pagedkv
