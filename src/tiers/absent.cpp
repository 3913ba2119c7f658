// Records and stores in a build of the core alone, where using them is an error.
#include <string>

#include "pagedkv/error.h"
#include "tiers/identity.h"
#include "tiers/saved/saved_sequence.h"
#include "tiers/store_tier.h"

namespace pagedkv {
namespace {

[[noreturn]] void refuse(const std::string& call) {
  throw InvalidArgument(
      call + ": this build has no records or stores; build with -DPAGEDKV_CORE_ONLY=OFF");
}

}  // namespace

Metadata describe_model(const CacheOptions&, const Model&) { return {}; }

void save_sequence(const TransferContext&, SequencePages&, const std::filesystem::path&) {
  refuse("save");
}

void load_sequence(const TransferContext&, const std::filesystem::path&,
                   std::optional<SequencePages>&) {
  refuse("load");
}

std::unique_ptr<StoreTier> make_store_tier(const TransferContext&,
                                           const std::vector<std::shared_ptr<Store>>&) {
  refuse("Cache");
}

}  // namespace pagedkv
