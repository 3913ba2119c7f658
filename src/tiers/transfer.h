// Moves rows between pages and records. The caller holds the pages, and not the cache's lock.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "pagedkv/executor.h"
#include "pages/arrival.h"
#include "pages/books.h"
#include "store/record/record.h"

namespace pagedkv {

/// The parts of a cache that records are moved in and out of.
struct Site {
  std::mutex& mutex;  // Guards the books.
  Books& books;
  Backend& backend;
  Executor& executor;
  const Metadata& identity;
  /// Takes an arrival's pages, or returns false if they do not fit. Call it outside the lock.
  /// Errors: IoError if they must spill and the disk is full.
  std::function<bool(Arrival&)> reserve;

  [[nodiscard]] const Model& model() const { return books.model(); }
};

/// An arrival that is abandoned unless it is finished. Destroy it outside the lock.
struct ScopedArrival : Arrival {
  ScopedArrival(const Site& site, const Outline& outline, bool share)
      : Arrival(site.books, outline, share), mutex(site.mutex) {}
  ScopedArrival(const ScopedArrival&) = delete;
  ScopedArrival& operator=(const ScopedArrival&) = delete;
  ~ScopedArrival() {
    const std::scoped_lock lock(mutex);
    abandon();
  }

  /// Whether reserving may push out cached pages. Records are then checked first, so that a damaged
  /// one leaves the cache as it was. Needs the lock.
  [[nodiscard]] bool may_evict(const Pool& pool) {
    const int64_t free_bytes = pool.capacity() - pool.used_bytes() - pool.cached_bytes();
    // Half, since slabs are not always full.
    return pool.cached_bytes() > 0 && missing_bytes() > free_bytes / 2 && fits();
  }

  std::mutex& mutex;
};

/// Consecutive rows of a record's tensor, and the slots that they lie in.
struct Run {
  int64_t row = 0;
  Span span;
  bool present = false;  // The slots already hold these tokens.
};

/// The runs for `positions`, from row `row` on. With `arrival`, its shared pages are `present`.
void append_runs(std::vector<Run>& runs, const GroupTable& table, int64_t page_size,
                 Range positions, int64_t row, const Arrival* arrival = nullptr);

/// The layers whose rows the pages of `group` hold.
std::vector<size_t> layers_of(const Model& model, size_t group);

void add_layer_tensors(Header& header, const Model& model, size_t group, int64_t tokens);
void add_state_tensors(Header& header, const Model& model, int64_t snapshots);

/// In these, `rows` start and end where pieces do, and `runs` may reach beyond them.
void write_rows(const Site& site, RecordWriter& record, size_t layer, std::span<const Run> runs,
                Range rows);
/// Fills the runs that are not `present`. With `compare`, returns whether the others already hold
/// the record's bytes.
bool read_rows(const Site& site, const RecordReader& record, size_t layer,
               std::span<const Run> runs, Range rows, bool compare);

void write_snapshot(const Site& site, RecordWriter& record, int64_t row, const Page& page);
/// Fills `page`; or if it is `present`, returns whether it already holds the record's bytes.
bool read_snapshot(const Site& site, const RecordReader& record, int64_t row, const Page& page,
                   bool present);

}  // namespace pagedkv
