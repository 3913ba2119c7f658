#include "ops/mla_batch.h"

#include "base/check.h"

namespace pagedkv::ops {

Batch::Batch(CallContext& context, const char* count_name, int64_t count,
             const TensorView* cached_lengths, const TensorView* all_lengths)
    : call_(context.call()) {
  check_at_least({call_, count_name}, count, 0);
  requests_.count = count;
  const auto read = [&](const char* name, const TensorView& view) {
    const Indexes entries = context.indexes(name, view, 1, "[sequences + 1]");
    read_cumulative(entries, count);
    IndexList list = entries.list();
    list.shape[0] = count + 1;
    return list;
  };
  if (cached_lengths != nullptr) requests_.cached = read("cu_ctx_cached_kv_lens", *cached_lengths);
  requests_.all = all_lengths != nullptr ? read("cu_seq_lens", *all_lengths) : requests_.cached;

  const IndexList& cached = requests_.cached;
  const IndexList& all = requests_.all;
  for (int64_t i = 0; is_known() && i < count; ++i) {
    const int64_t old = cached(i + 1) - cached(i);
    const int64_t length = all(i + 1) - all(i);
    require(length >= old, call_, ": cu_seq_lens gives request ", i, " a length of ", length,
            ", but cu_ctx_cached_kv_lens gives it ", old,
            " cached tokens; cu_seq_lens counts cached and new ones");
    cached_.push_back({0, cached(i), old});
    new_.push_back({old, all(i) - cached(i), length - old});
  }
}

void Batch::limit(const char* name, int64_t longest, bool of_new) {
  const Argument argument{call_, name};
  check_at_least(argument, longest, 0);
  for (size_t i = 0; i < new_.size(); ++i) {
    const int64_t count = new_[i].count + (of_new ? 0 : cached_[i].count);
    require(count <= longest, argument, " is ", longest, ", but request ", i, " has ", count,
            " such tokens; it must cover the longest");
  }
  requests_.longest_name = name;
  requests_.longest = longest;
  requests_.longest_is_of_new = of_new;
}

int64_t Batch::rows(Tokens tokens, const TensorView& view) {
  const std::span<const Stretch> known = stretches(tokens);
  int64_t total = known.empty() ? 0 : known.back().row + known.back().count;
  if (!is_known()) total = view.shape[0];
  (tokens == Tokens::kNew ? requests_.new_rows : requests_.cached_rows) = total;
  return total;
}

Requests Batch::moving(Tokens tokens) const {
  Requests requests = requests_;
  requests.moves_new = tokens == Tokens::kNew;
  return requests;
}

}  // namespace pagedkv::ops
