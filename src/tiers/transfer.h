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
#include "pages/page_manager.h"
#include "pages/pending_load.h"
#include "store/record/record.h"

namespace pagedkv {

/// The parts of a cache that records are moved in and out of.
struct TransferContext {
  std::mutex& mutex;  // The cache's, which guards `manager`.
  PageManager& manager;
  Backend& backend;
  Executor& executor;
  const Metadata& identity;
  /// Takes the pages of a load, or returns false if they do not fit. Call it outside the lock.
  /// Errors: IoError if they must spill and the disk is full.
  std::function<bool(PendingLoad&)> reserve;

  [[nodiscard]] const Model& model() const { return manager.model(); }
};

/// Consecutive rows of a record's tensor, and the slots that they lie in.
struct RowSpan {
  int64_t row = 0;
  Span span;
  bool present = false;  // The slots already hold these tokens.
};

/// Adds the spans for `positions`, from row `row` on. With `load`, its shared pages are `present`.
void append_row_spans(std::vector<RowSpan>& row_spans, const GroupTable& table, int64_t page_size,
                      Range positions, int64_t row, const PendingLoad* load = nullptr);

/// The layers whose rows the pages of `group` hold.
std::vector<size_t> layers_of(const Model& model, size_t group);

void add_layer_tensors(Header& header, const Model& model, size_t group, int64_t tokens);
void add_state_tensors(Header& header, const Model& model, int64_t snapshots);

/// A record without bidirectional ranges has no tensor for them, and so stays readable by releases
/// that do not know them. Those refuse a record that has the tensor.
void add_bidirectional_tensor(Header& header, std::span<const Range> ranges);
void write_bidirectional(RecordWriter& record, std::span<const Range> ranges);
/// Errors: BadRecord unless a sequence of `length` can have them.
BidirectionalRanges read_bidirectional(const RecordReader& record, int64_t length);

/// Here and in `read_rows`, `rows` must start and end on the boundaries of the record's checksummed
/// pieces. `row_spans` may reach beyond them.
void write_rows(const TransferContext& context, RecordWriter& record, size_t layer,
                std::span<const RowSpan> row_spans, Range rows);
/// Fills the spans that are not `present`. With `compare`, returns whether the others already hold
/// the record's bytes.
bool read_rows(const TransferContext& context, const RecordReader& record, size_t layer,
               std::span<const RowSpan> row_spans, Range rows, bool compare);

void write_snapshot(const TransferContext& context, RecordWriter& record, int64_t row,
                    const Page& page);
/// Fills `page`; or if it is `present`, returns whether it already holds the record's bytes.
bool read_snapshot(const TransferContext& context, const RecordReader& record, int64_t row,
                   const Page& page, bool present);

}  // namespace pagedkv
