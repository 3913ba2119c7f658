// Which rows a move takes where, told by the caller's own indexes, which the host may be unable to
// read. A GPU follows a route where the CPU follows runs, and checks it on the way.
#pragma once

#include <array>
#include <cstdint>
#include <variant>

namespace pagedkv {

/// A list or a table of int32 or int64. One that is absent has no data, and reads as zeros.
struct IndexList {
  const char* name = "";  ///< A literal, for messages.
  const void* data = nullptr;
  std::array<int64_t, 2> shape{};
  std::array<int64_t, 2> strides{};
  bool is_int32 = false;
  bool on_gpu = false;

  [[nodiscard]] constexpr int64_t operator()(int64_t row, int64_t column = 0) const {
    if (data == nullptr) return 0;
    const int64_t offset = row * strides[0] + column * strides[1];
    return is_int32 ? static_cast<const int32_t*>(data)[offset]
                    : static_cast<const int64_t*>(data)[offset];
  }
};

/// Row i to or from slot `slots(i)`. A negative slot stores nothing, and loads zeros.
struct SlotRoute {
  IndexList slots;
  int64_t blocks = 0;
  int64_t block_size = 0;
  bool storing = false;
};

/// Block `pairs(i, 0)` to block `pairs(i, 1)`. A block is one row.
struct PairRoute {
  IndexList pairs;
  int64_t source_blocks = 0;
  int64_t destination_blocks = 0;
  bool within = false;  ///< Both sides are one tensor.
};

/// Each sequence's tokens from the blocks of its table, to consecutive rows.
struct TableRoute {
  IndexList tables;
  IndexList lengths;
  IndexList offsets;
  int64_t blocks = 0;
  int64_t block_size = 0;
  int64_t rows = 0;
  bool cumulative = false;
};

/// Requests that have cached tokens and then new ones, each kind in dense rows of its own.
struct Requests {
  IndexList cached;  ///< Cumulative, as is `all`.
  IndexList all;
  int64_t count = 0;
  int64_t cached_rows = -1;  ///< What the tensors hold; -1 where the call takes none.
  int64_t new_rows = -1;
  const char* longest_name = "";
  int64_t longest = 0;
  bool longest_is_of_new = false;  ///< Or else of all.
  bool moves_new = false;          ///< Or else the cached ones.
};

/// Requests to or from those of their blocks that lie in one pool: new tokens are stored.
struct PoolRoute {
  Requests requests;
  IndexList table;  ///< [requests, blocks], with bit 31 set for the secondary pool.
  int64_t layer_in_pool = 0;
  int64_t blocks = 0;
  int64_t block_size = 0;
  bool secondary = false;
  bool alone = false;  ///< The other pool has no blocks.
};

/// Requests to consecutive blocks.
struct PlaneRoute {
  Requests requests;
  int64_t blocks_apart = 0;
  int64_t block_size = 0;
};

using Route = std::variant<SlotRoute, PairRoute, TableRoute, PoolRoute, PlaneRoute>;

}  // namespace pagedkv
