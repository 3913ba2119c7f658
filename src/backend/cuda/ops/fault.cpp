#include "backend/cuda/ops/fault.h"

#include <bit>

#include "base/check.h"

namespace pagedkv::cuda {
namespace {

std::string complaint(const Fault& fault) {
  using enum Fault::Kind;
  const auto& [kind, name, index, value, limit, column] = fault;
  const char* argument = name.text;
  const std::string entry = concat(argument, "[", index, "]");
  switch (kind) {
    case kSlot:
      return concat(entry, " is ", value, ", but the caches have ", limit, " slots");
    case kSource:
    case kDestination:
      return concat(entry, " has ", kind == kSource ? "source " : "destination ", value,
                    ", but there are ", limit, " blocks");
    case kNegative:
      return concat(entry, " is ", value, "; pass 0 or more");
    case kStart:
      return concat(entry, " is ", value, "; cumulative lengths start at 0");
    case kDecrease:
      return concat(entry, " is ", value, ", after ", limit, "; cumulative lengths never decrease");
    case kFewerThanCached:
      return concat(argument, " gives request ", index, " a length of ", value, ", but it has ",
                    limit, " cached tokens; ", argument, " counts cached and new ones");
    case kLongest:
      return concat(argument, " is ", limit, ", but request ", index, " has ", value,
                    " such tokens; it must cover the longest");
    case kCachedRows:
    case kNewRows:
      return concat(entry, " gives ", value, kind == kNewRows ? " new" : " cached",
                    " tokens in all, but their tensors have ", limit, " rows");
    case kColumn:
      return concat("position ", value, " of request ", index, " lies in its block ", column,
                    ", but ", argument, " has ", limit, " blocks for each");
    case kPrimaryBlock:
    case kSecondaryBlock:
      return concat(argument, " puts block ", column, " of request ", index, " at block ", value,
                    " of the ", kind == kPrimaryBlock ? "primary" : "secondary",
                    " pool, which has ", limit, " blocks");
    case kScale:
      return concat(entry, " is ", std::bit_cast<float>(static_cast<uint32_t>(value)),
                    "; pass a positive, finite scale");
    case kRepeatedSlot:
      return concat(entry, " is ", value,
                    ", as is another entry; give each token its own slot, or -1");
    case kRepeatedDestination:
      return concat(entry, " has destination ", value,
                    ", as has another pair; name each destination once");
    case kSourceWritten:
      return concat(entry, " has source ", value,
                    ", which is another pair's destination; make such copies in separate calls");
    case kSharedSlot:
      return concat(argument, " puts new tokens of request ", index, ", in its block ", column,
                    ", in the same slots as others; give each its own block");
    case kPlanTokens:
      return concat("the plan was refilled with ", value, " tokens, but q had ", limit,
                    " rows when the graph was captured; replay a larger graph");
    case kPlanBlocks:
      return concat("the plan was refilled with block ", value,
                    " in block_tables, but the graph was captured with ", limit, " blocks");
  }
  return concat(argument, " is wrong");
}

}  // namespace

std::string describe(const char* call, const Fault& fault) {
  return concat(call, ": ", complaint(fault), " (the GPU found this after that call had returned)");
}

}  // namespace pagedkv::cuda
