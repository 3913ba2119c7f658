// Records: safetensors files with a version and checksums, as docs/records.md specifies them.
// A piece is the run of a tensor's rows that one checksum covers. Pieces may be read and written in
// any order, on any threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/check.h"
#include "platform/file.h"
#include "store/record/safetensors.h"

namespace pagedkv {

inline constexpr int64_t kRecordVersion = 1;
/// The tokens of a layer's tensor that one checksum covers.
inline constexpr int64_t kPieceTokens = 64;

/// A reusable buffer that, unlike a vector, does not initialise its bytes.
class Buffer {
 public:
  /// Gives `size` bytes. What they held before is lost.
  std::span<std::byte> resize(int64_t size);
  [[nodiscard]] std::span<std::byte> bytes() const { return {data_.get(), size_}; }

 private:
  std::unique_ptr<std::byte[]> data_;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

/// A tensor and its place in a record. Rows are its first dimension.
struct PlacedTensor : TensorEntry {
  int64_t row_bytes = 0;
  int64_t piece_rows = 0;
  int64_t first_checksum = 0;
};

/// Where everything lies in a record.
class RecordLayout {
 public:
  /// Lays out a new record. Errors: InvalidArgument past the format's limits.
  explicit RecordLayout(Header contents);

  [[nodiscard]] int64_t bytes() const { return data_offset_ + tensors_.back().end; }
  [[nodiscard]] const Metadata& metadata() const { return metadata_; }
  /// The tensors in the file's order, including the one that holds the checksums.
  [[nodiscard]] std::span<const PlacedTensor> tensors() const { return tensors_; }

  [[nodiscard]] bool has_tensor(const std::string& name) const { return by_name_.contains(name); }

  /// Errors: BadRecord if the tensor or field is missing, or a number is not from 0 to 2^61.
  [[nodiscard]] const PlacedTensor& tensor(const std::string& name) const;
  [[nodiscard]] const std::string& text(const std::string& field) const;
  [[nodiscard]] int64_t number(const std::string& field) const;

 protected:
  RecordLayout() = default;

  /// Takes the tensors of `header`, which must cover the data without gaps. Returns the count of
  /// checksums.
  int64_t place(Header header);
  [[nodiscard]] int64_t offset(const PlacedTensor& tensor, int64_t row) const {
    return data_offset_ + tensor.begin + row * tensor.row_bytes;
  }

  Metadata metadata_;
  std::vector<PlacedTensor> tensors_;
  std::map<std::string, size_t> by_name_;
  int64_t data_offset_ = 0;
  std::string header_;  // The bytes before the data.
  std::vector<uint64_t> checksums_;
};

class RecordWriter : public RecordLayout {
 public:
  using Sink = std::function<void(int64_t offset, std::span<const std::byte> bytes)>;

  RecordWriter(Header contents, const NewFile& file);
  RecordWriter(Header contents, Buffer& memory);

  /// `rows` must be whole pieces.
  void write(const PlacedTensor& tensor, int64_t first_row, std::span<const std::byte> rows);

  /// Adds the header and the checksums, once every row has been written.
  void finish();

 private:
  Sink sink_;
};

/// Trusts nothing that it reads. Errors: BadRecord, naming the cause; IoError from a file.
class RecordReader : public RecordLayout {
 public:
  /// Both check the header. Their argument must outlive the reader.
  explicit RecordReader(const File& file);
  explicit RecordReader(std::span<const std::byte> memory);

  /// Reads whole pieces and verifies their checksums. The result may point into `scratch`.
  std::span<const std::byte> read(const PlacedTensor& tensor, int64_t first_row, int64_t rows,
                                  Buffer& scratch) const;

  /// Reads a whole tensor of int64 that has `columns` columns, or one dimension if that is 0.
  [[nodiscard]] std::vector<int64_t> read_integers(const std::string& name, int64_t columns) const;

  /// Checks that the record holds exactly these tensors, and its checksums.
  void expect(std::span<const TensorEntry> expected) const;

  /// Checks every piece.
  void verify() const;

 private:
  void open(int64_t size);
  void check_version() const;
  std::span<const std::byte> fetch(int64_t from, int64_t size, Buffer& scratch) const;

  const File* file_ = nullptr;
  std::span<const std::byte> memory_;
};

/// Runs `action`, and puts `name` before the cause of any BadRecord.
template <class Action>
auto naming_record(const std::string& name, const Action& action) {
  try {
    return action();
  } catch (const BadRecord& error) {
    fail<BadRecord>(name, ": ", error.what());
  }
}

}  // namespace pagedkv
