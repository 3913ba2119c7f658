// What the opaque handles hold.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "c/arguments.h"
#include "pagedkv/cache.h"
#include "pagedkv/pagedkv_c.h"

struct pagedkv_cache {
  pagedkv::Cache cache;
};

struct pagedkv_sequence {
  pagedkv::Sequence sequence;
};

struct pagedkv_prefetch {
  pagedkv::Prefetch prefetch;
};

struct pagedkv_step {
  pagedkv::Step step;
  mutable std::mutex mutex{};                         // Guards `table`.
  mutable std::optional<pagedkv::PageTable> table{};  // Set once: the caller points into it.
};

struct pagedkv_store {
  std::shared_ptr<pagedkv::Store> store;
};

struct pagedkv_executor {
  std::shared_ptr<pagedkv::Executor> executor;
};

namespace pagedkv::c {

// The object behind a handle, which must not be null.
inline Cache& unwrap(pagedkv_cache* handle) { return required(handle, "cache").cache; }
inline const Cache& unwrap(const pagedkv_cache* handle) { return required(handle, "cache").cache; }
inline Sequence& unwrap(pagedkv_sequence* handle) { return required(handle, "sequence").sequence; }
inline const Sequence& unwrap(const pagedkv_sequence* handle) {
  return required(handle, "sequence").sequence;
}
inline Step& unwrap(pagedkv_step* handle) { return required(handle, "step").step; }
inline const Step& unwrap(const pagedkv_step* handle) { return required(handle, "step").step; }
inline Store& unwrap(pagedkv_store* handle) { return *required(handle, "store").store; }

}  // namespace pagedkv::c
