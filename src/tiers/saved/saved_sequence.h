// Records of kind "sequence". Call these outside the cache's lock.
#pragma once

#include <filesystem>
#include <optional>

#include "pages/sequence_pages.h"
#include "tiers/transfer.h"

namespace pagedkv {

/// `sequence` must not change during the call, so pass a fork. Errors: IoError.
void save_sequence(const TransferContext& context, SequencePages& sequence,
                   const std::filesystem::path& path);

/// Sets `result`, which it does under the lock. Errors: IoError, BadRecord, OutOfPages.
void load_sequence(const TransferContext& context, const std::filesystem::path& path,
                   std::optional<SequencePages>& result);

}  // namespace pagedkv
