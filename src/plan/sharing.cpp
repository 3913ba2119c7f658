#include "plan/sharing.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

namespace pagedkv {
namespace {

// Fewer shared keys than this save less than that merge costs.
constexpr int64_t kMinSharedKeys = 64;
// A sequence with more new tokens already uses each key often enough to hide reading it.
constexpr size_t kMaxSharingTokens = 64;

void add_pass(std::span<const Reader> readers, size_t span_count, AttentionPlan& plan) {
  if (span_count == 0) return;
  const size_t first_token = plan.tokens.size();
  for (const Reader& reader : readers) {
    for (size_t i = 0; i < reader.token_count; ++i) {
      plan.tokens.push_back(static_cast<int32_t>(reader.first_token + i));
    }
  }
  plan.passes.push_back(
      {readers[0].first_span, span_count, first_token, plan.tokens.size() - first_token});
}

/// Readers whose first `common_spans` spans are the same. They have been in `level` shared passes.
struct CommonPrefix {
  std::vector<Reader> readers;
  size_t common_spans = 0;
  int level = 0;
};

/// Extends the prefix as far as all its readers go together, and makes it a pass if that pays.
void share_common_spans(CommonPrefix& prefix, AttentionPlan& plan) {
  const auto spans_of = [&](const Reader& reader) {
    return std::span(plan.spans).subspan(reader.first_span, reader.span_count);
  };
  auto shared = spans_of(prefix.readers[0]);
  for (const Reader& reader : std::span(prefix.readers).subspan(1)) {
    const auto differs = std::ranges::mismatch(shared.subspan(prefix.common_spans),
                                               spans_of(reader).subspan(prefix.common_spans));
    shared = {shared.begin(), differs.in1};
  }
  prefix.common_spans = shared.size();
  int64_t keys = 0;
  for (const Span& span : shared) keys += span.count;
  if (keys < kMinSharedKeys) return;
  add_pass(prefix.readers, shared.size(), plan);
  for (Reader& reader : prefix.readers) {
    reader.first_span += shared.size();
    reader.span_count -= shared.size();
  }
  prefix.common_spans = 0;
  ++prefix.level;
}

/// Sorts the readers into longer prefixes by their next span. One that has no more is finished.
void split_by_next_span(const CommonPrefix& prefix, AttentionPlan& plan,
                        std::vector<CommonPrefix>& prefixes) {
  std::map<Span, size_t> by_span;
  for (const Reader& reader : prefix.readers) {
    if (reader.span_count == prefix.common_spans) {
      add_pass({&reader, 1}, reader.span_count, plan);
      continue;
    }
    const Span& next = plan.spans[reader.first_span + prefix.common_spans];
    const auto [found, is_new] = by_span.try_emplace(next, prefixes.size());
    if (is_new) prefixes.push_back({{}, prefix.common_spans + 1, prefix.level});
    prefixes[found->second].readers.push_back(reader);
  }
}

}  // namespace

void add_passes(std::span<const Reader> readers, AttentionPlan& plan, int64_t shared_tokens) {
  std::vector<CommonPrefix> prefixes(1);
  int64_t tokens = 0;
  for (const Reader& reader : readers) {
    if (reader.token_count <= kMaxSharingTokens) {
      prefixes[0].readers.push_back(reader);
      tokens += static_cast<int64_t>(reader.token_count);
    } else {
      add_pass({&reader, 1}, reader.span_count, plan);
    }
  }
  const int64_t levels =
      std::min(kMaxSharedLevels, shared_tokens / std::max<int64_t>(tokens, 1) - 1);
  for (size_t next = 0; next < prefixes.size(); ++next) {
    CommonPrefix prefix = std::move(prefixes[next]);
    if (prefix.readers.size() > 1 && prefix.level < levels) {
      share_common_spans(prefix, plan);
      split_by_next_span(prefix, plan, prefixes);
    } else {
      for (const Reader& reader : prefix.readers) add_pass({&reader, 1}, reader.span_count, plan);
    }
  }
}

}  // namespace pagedkv
