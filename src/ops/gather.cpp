// Ascend's gather from pages into dense rows.
#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "base/check.h"
#include "ops/arguments.h"
#include "ops/call_context.h"
#include "pagedkv/ops.h"

namespace pagedkv::ops {
namespace {

constexpr std::string_view kCall = "gather_pa_kv_cache";
constexpr int64_t kNzChunkBytes = 32;

MovePart plain_part(Argument cache_name, const TensorView& cache, Argument out_name,
                    const MutableTensorView& out) {
  check_rank(cache_name, cache, 4, "[blocks, block_size, heads, dim]");
  check_rank(out_name, out, 3, "[tokens, heads, dim], or name cache_mode 'PA_NZ'");
  const auto& n = cache.shape;
  const auto& s = cache.strides;
  check_shape(out_name, out, {out.shape[0], n[2], n[3]}, "[tokens, heads, dim]");
  return {{cache.data, cache.dtype, s[0], s[1], {s[2], 0, s[3]}},
          {out.data, out.dtype, 0, out.strides[0], {out.strides[1], 0, out.strides[2]}},
          {n[2], 1, n[3]}};
}

/// A checked output as [tokens, heads * dim], if its strides allow that.
std::optional<MutableTensorView> join_heads(const MutableTensorView& out) {
  if (out.rank == 2) return out;
  const auto& n = out.shape;
  const auto& s = out.strides;
  if (element_count(out) > 0 && n[1] > 1 && n[2] > 1 && s[1] != n[2] * s[2]) return std::nullopt;
  return MutableTensorView(out.data, out.dtype, {n[0], checked_mul(n[1], n[2], "a token size")},
                           {s[0], n[2] == 1 ? s[1] : s[2]});
}

MovePart nz_part(Argument cache_name, const TensorView& cache, Argument out_name,
                 const MutableTensorView& out) {
  check_rank(cache_name, cache, 4, "[blocks, heads * dim / E, block_size, E]");
  check_rank(out_name, out, out.rank == 2 ? 2 : 3, "[tokens, heads, dim] or [tokens, heads * dim]");
  const auto& n = cache.shape;
  const auto& s = cache.strides;
  const int64_t chunk = kNzChunkBytes / size_of(cache.dtype);
  require(n[3] == chunk, cache_name, " has shape ", shape_of(cache), "; in PA_NZ the last size of ",
          cache.dtype, " is E = ", chunk);
  const int64_t width = checked_mul(out.shape[1], out.rank == 2 ? 1 : out.shape[2], "a token size");
  require(width % chunk == 0, out_name, " has heads * dim = ", width,
          "; PA_NZ needs a multiple of E = ", chunk);
  require(width / chunk == n[1], out_name, " has shape ", shape_of(out), ", but ", cache_name.name,
          " holds heads * dim = ", checked_mul(n[1], chunk, "a token size"));
  if (const auto joined = join_heads(out)) {
    const int64_t step = joined->strides[1];
    return {{cache.data, cache.dtype, s[0], s[2], {0, s[1], s[3]}},
            {out.data, out.dtype, 0, out.strides[0], {0, chunk * step, step}},
            {1, n[1], chunk}};
  }
  // A run of E elements has one stride, so it cannot go on into a head that lies elsewhere.
  if (out.shape[2] % chunk != 0) {
    check_dense_from(out_name, out, 1,
                     concat("unless dim is a multiple of E = ", chunk, ", each token"));
  }
  const int64_t chunks = out.shape[2] / chunk;
  const int64_t step = out.strides[2];
  return {{cache.data, cache.dtype, s[0], s[2], {chunks * s[1], s[1], s[3]}},
          {out.data, out.dtype, 0, out.strides[0], {out.strides[1], chunk * step, step}},
          {out.shape[1], chunks, chunk}};
}

/// One count of tokens for each sequence; none if they are not on the host.
std::vector<int64_t> read_counts(const Indexes& entries, int64_t sequences) {
  const Argument argument = entries.argument();
  require(entries.size() == sequences, argument, " has ", entries.size(),
          " entries, but block_tables has ", sequences, " rows; pass one for each");
  std::vector<int64_t> counts;
  for (int64_t i = 0; entries.on_host() && i < sequences; ++i) {
    counts.push_back(entries(i));
    require(counts.back() >= 0, argument, "[", i, "] is ", counts.back(), "; pass 0 or more");
  }
  return counts;
}

std::vector<int64_t> read_lengths(const Indexes& entries, int64_t sequences, bool cumulative) {
  if (!cumulative) return read_counts(entries, sequences);
  require(entries.size() - 1 == sequences, entries.argument(), " has shape [", entries.size(),
          "]; pass it as [sequences + 1] = [", checked_add(sequences, 1, "the number of sequences"),
          "]");
  std::vector<int64_t> lengths = read_cumulative(entries, sequences);
  for (size_t i = 0; i + 1 < lengths.size(); ++i) lengths[i] = lengths[i + 1] - lengths[i];
  if (!lengths.empty()) lengths.pop_back();
  return lengths;
}

void add_runs(const TableRoute& route, const std::vector<int64_t>& lengths, Move& move) {
  const int64_t columns = route.tables.shape[1];
  int64_t row = 0;
  for (int64_t i = 0; i < std::ssize(lengths); ++i) {
    const int64_t end = row + std::min(lengths[i], route.rows - row);
    for (int64_t column = std::min(route.offsets(i) / route.block_size, columns); row < end;
         ++column) {
      const int64_t block = column < columns ? route.tables(i, column) : kZeroBlock;
      const int64_t count = std::min(route.block_size, end - row);
      move.add({{block >= 0 && block < route.blocks ? block : kZeroBlock, 0}, {0, row}, count});
      row += count;
    }
  }
}

}  // namespace

void gather_pa_kv_cache(const TensorView& key_cache, const TensorView& value_cache,
                        const TensorView& block_tables, const TensorView& seq_lens,
                        const MutableTensorView& key, const MutableTensorView& value,
                        const std::optional<TensorView>& seq_offset, bool is_seq_lens_cumsum,
                        std::string_view cache_mode, const Options& options) {
  CallContext context(kCall, {"key_cache", key_cache}, options);
  const bool nz = cache_mode == "PA_NZ";
  require(nz || cache_mode == "Norm", kCall, ": cache_mode is '", cache_mode,
          "'; pass 'Norm' or 'PA_NZ'");
  const auto part = nz ? nz_part : plain_part;
  Move move{{part({kCall, "key_cache"}, key_cache, {kCall, "key"}, key),
             part({kCall, "value_cache"}, value_cache, {kCall, "value"}, value)}};
  check_dtype({kCall, "key"}, key, key_cache.dtype);
  check_dtype({kCall, "value"}, value, value_cache.dtype);
  const size_t token_axis = nz ? 2 : 1;
  const int64_t blocks = key_cache.shape[0];
  const int64_t block_size = key_cache.shape[token_axis];
  require(value_cache.shape[0] == blocks && value_cache.shape[token_axis] == block_size, kCall,
          ": key_cache has ", blocks, " blocks of ", block_size, " tokens, but value_cache has ",
          value_cache.shape[0], " of ", value_cache.shape[token_axis], "; they must agree");
  check_at_least({kCall, "the block size of key_cache"}, block_size, 1);
  const int64_t rows = key.shape[0];
  require(value.shape[0] == rows, kCall, ": key has ", rows, " rows, but value has ",
          value.shape[0], "; they must agree");

  const Indexes tables =
      context.indexes("block_tables", block_tables, 2, "[sequences, max_blocks]");
  const Indexes lens = context.indexes("seq_lens", seq_lens, 1,
                                       is_seq_lens_cumsum ? "[sequences + 1]" : "[sequences]");
  const std::vector<int64_t> lengths = read_lengths(lens, tables.size(), is_seq_lens_cumsum);
  TableRoute route{tables.list(), lens.list(), {}, blocks, block_size, rows, is_seq_lens_cumsum};
  if (seq_offset) {
    const Indexes offsets = context.indexes("seq_offset", *seq_offset, 1, "[sequences]");
    read_counts(offsets, tables.size());
    route.offsets = offsets.list();
  }
  context.check_data({{"key", key}, {"value", value}},
                     {{"key_cache", key_cache}, {"value_cache", value_cache}});

  if (context.is_cpu()) add_runs(route, lengths, move);
  context.run(std::move(move), route);
}

}  // namespace pagedkv::ops
