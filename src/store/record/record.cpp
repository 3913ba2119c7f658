#include "store/record/record.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <tuple>
#include <utility>

#include "base/dtype.h"
#include "store/digest.h"
#include "store/escape.h"

namespace pagedkv {
namespace {

static_assert(std::endian::native == std::endian::little, "records are little-endian");

constexpr int64_t kPrefixBytes = sizeof(uint64_t);  // The header's length.
constexpr int64_t kMaxHeaderBytes = int64_t{16} << 20;
constexpr int64_t kMaxPieceBytes = int64_t{1} << 31;
constexpr int64_t kMaxNumber = int64_t{1} << 61;
constexpr const char* kChecksums = "checksums";

template <class... Parts>
void require_valid(bool condition, const Parts&... parts) {
  if (!condition) fail<BadRecord>(parts...);
}

bool is_text(std::string_view text) { return std::ranges::all_of(text, is_printable); }

/// Works out the sizes of a tensor's rows and pieces, and checks them against the limits.
PlacedTensor measure(TensorEntry entry) {
  PlacedTensor tensor{std::move(entry)};
  require_valid(is_text(tensor.name) && !tensor.shape.empty(),
                "it is damaged: a tensor has an unreadable name, or no rows");
  const int64_t rows = tensor.shape[0];
  tensor.piece_rows = tensor.name.starts_with("layers.")   ? kPieceTokens
                      : tensor.name.starts_with("states.") ? 1
                                                           : std::max<int64_t>(rows, 1);
  tensor.row_bytes = size_of(tensor.dtype);
  for (const int64_t size : std::span(tensor.shape).subspan(1)) {
    require_valid(size >= 1 && size <= kMaxPieceBytes / tensor.row_bytes, "tensor ", tensor.name,
                  " has rows that are empty or past the limit of 2 GiB");
    tensor.row_bytes *= size;
  }
  require_valid(std::min(rows, tensor.piece_rows) <= kMaxPieceBytes / tensor.row_bytes &&
                    rows <= kMaxNumber / tensor.row_bytes,
                "tensor ", tensor.name, " has pieces past the limit of 2 GiB");
  return tensor;
}

int64_t piece_count(const PlacedTensor& tensor) {
  return tensor.name == kChecksums ? 0 : ceil_div(tensor.shape[0], tensor.piece_rows);
}

/// Calls `action` with the number of each piece's checksum, and its bytes.
template <class Action>
void for_each_piece(const PlacedTensor& tensor, int64_t first_row, std::span<const std::byte> rows,
                    const Action& action) {
  int64_t number = tensor.first_checksum + first_row / tensor.piece_rows;
  while (!rows.empty()) {
    const int64_t size = std::min(std::ssize(rows), tensor.piece_rows * tensor.row_bytes);
    action(number++, rows.first(size));
    rows = rows.subspan(size);
  }
}

}  // namespace

std::span<std::byte> Buffer::resize(int64_t size) {
  if (std::cmp_greater(size, capacity_)) {
    data_ = std::make_unique_for_overwrite<std::byte[]>(size);
    capacity_ = size;
  }
  size_ = size;
  return bytes();
}

RecordLayout::RecordLayout(Header contents) try {
  contents.metadata["format"] = "pagedkv";
  contents.metadata["version"] = std::to_string(kRecordVersion);
  std::vector<TensorEntry>& entries = contents.tensors;
  int64_t count = 1;
  for (const TensorEntry& entry : entries) count += piece_count(measure(entry));
  entries.insert(entries.begin(), {kChecksums, DType::kUInt64, {count}});
  // Wide elements come first, so that every tensor is aligned without gaps.
  std::ranges::stable_sort(entries, std::greater{},
                           [](const TensorEntry& entry) { return size_of(entry.dtype); });
  int64_t end = 0;
  for (TensorEntry& entry : entries) {
    entry.begin = end;
    entry.end = end += entry.shape[0] * measure(entry).row_bytes;
  }
  const std::string json = encode_header(contents);
  const int64_t length = std::ssize(json);
  require_valid(length <= kMaxHeaderBytes, "the header is past the limit of 16 MiB");
  header_ = std::string(reinterpret_cast<const char*>(&length), kPrefixBytes) + json;
  data_offset_ = std::ssize(header_);
  checksums_.resize(place(std::move(contents)));
} catch (const BadRecord& error) {
  fail("save: a record cannot hold this sequence: ", error.what());
}

int64_t RecordLayout::place(Header header) {
  metadata_ = std::move(header.metadata);
  std::ranges::stable_sort(header.tensors, {}, [](const TensorEntry& entry) {
    return std::tuple(entry.begin, entry.end);
  });
  int64_t count = 1;
  int64_t end = 0;
  for (TensorEntry& entry : header.tensors) {
    PlacedTensor& tensor = tensors_.emplace_back(measure(std::move(entry)));
    require_valid(by_name_.emplace(tensor.name, tensors_.size() - 1).second,
                  "it is damaged: tensor ", tensor.name, " appears twice");
    require_valid(tensor.begin == end && tensor.end <= kMaxNumber &&
                      tensor.end - end == tensor.shape[0] * tensor.row_bytes,
                  "it is damaged: the offsets of tensor ", tensor.name, " do not fit its shape");
    end = tensor.end;
    tensor.first_checksum = count;
    count += piece_count(tensor);
  }
  const PlacedTensor& table = tensor(kChecksums);
  require_valid(table.dtype == DType::kUInt64 && table.shape == std::vector{count},
                "it is damaged: the checksums do not fit the tensors");
  return count;
}

const PlacedTensor& RecordLayout::tensor(const std::string& name) const {
  const auto found = by_name_.find(name);
  require_valid(found != by_name_.end(), "it is damaged: tensor ", name, " is missing");
  return tensors_[found->second];
}

const std::string& RecordLayout::text(const std::string& field) const {
  const auto found = metadata_.find(field);
  require_valid(found != metadata_.end(), "it is damaged: the field ", field, " is missing");
  return found->second;
}

int64_t RecordLayout::number(const std::string& field) const {
  const std::string& digits = text(field);
  int64_t value = -1;
  std::from_chars(digits.data(), digits.data() + digits.size(), value);
  require_valid(value >= 0 && value <= kMaxNumber && std::to_string(value) == digits,
                "it is damaged: the field ", field, " is not a number from 0 to 2^61");
  return value;
}

RecordWriter::RecordWriter(Header contents, const NewFile& file)
    : RecordLayout(std::move(contents)),
      sink_([&file](int64_t at, std::span<const std::byte> data) { file.write(at, data); }) {}

RecordWriter::RecordWriter(Header contents, Buffer& memory)
    : RecordLayout(std::move(contents)),
      sink_([to = memory.resize(bytes())](int64_t at, std::span<const std::byte> data) {
        std::ranges::copy(data, to.begin() + at);
      }) {}

void RecordWriter::write(const PlacedTensor& tensor, int64_t first_row,
                         std::span<const std::byte> rows) {
  for_each_piece(tensor, first_row, rows, [&](int64_t index, std::span<const std::byte> piece) {
    checksums_[index] = checksum(piece);
  });
  sink_(offset(tensor, first_row), rows);
}

void RecordWriter::finish() {
  checksums_[0] = checksum(bytes_of(header_));
  sink_(0, bytes_of(header_));
  sink_(offset(tensor(kChecksums), 0), bytes_of(checksums_));
}

RecordReader::RecordReader(const File& file) : file_(&file) { open(file.size()); }

RecordReader::RecordReader(std::span<const std::byte> memory) : memory_(memory) {
  open(std::ssize(memory));
}

void RecordReader::open(int64_t size) {
  Buffer scratch;
  require_valid(size > kPrefixBytes, "it is cut short (truncated), or not a record: it has only ",
                size, " bytes");
  uint64_t length = 0;
  std::memcpy(&length, fetch(0, kPrefixBytes, scratch).data(), kPrefixBytes);
  require_valid(length <= kMaxHeaderBytes, "it is damaged, or not a record: its header's size of ",
                length, " bytes is past the limit of 16 MiB");
  data_offset_ = kPrefixBytes + static_cast<int64_t>(length);
  require_valid(data_offset_ <= size, "it is cut short (truncated): the header alone needs ",
                data_offset_, " bytes, and there are ", size);
  const std::span<const std::byte> front = fetch(0, data_offset_, scratch);
  const uint64_t header_checksum = checksum(front);
  Header header =
      parse_header({reinterpret_cast<const char*>(front.data()) + kPrefixBytes, length});
  metadata_ = header.metadata;
  check_version();
  require_valid(header.types_known, "it is damaged: a tensor has an unknown dtype");
  const int64_t count = place(std::move(header));
  require_valid(size >= bytes(), "it is cut short (truncated): it has ", size, " of ", bytes(),
                " bytes");
  require_valid(size == bytes(), "it is damaged: ", size - bytes(), " bytes follow its end");

  const auto read_checksums = [&](int64_t first) {
    const auto table = fetch(offset(tensor(kChecksums), 0), first * sizeof(uint64_t), scratch);
    checksums_.resize(first);
    std::memcpy(checksums_.data(), table.data(), table.size());
  };
  read_checksums(1);
  require_valid(checksums_[0] == header_checksum,
                "it is damaged: the header's checksum does not match");
  for (const auto& [field, value] : metadata_) {
    require_valid(is_text(field) && is_text(value), "it is damaged: a field is not ASCII");
  }
  read_checksums(count);
}

// This check comes first, since a record of another version may break any of the other rules.
void RecordReader::check_version() const {
  const auto format = metadata_.find("format");
  require_valid(format != metadata_.end() && format->second == "pagedkv",
                "it is a foreign safetensors file, not a pagedkv record");
  const int64_t version = number("version");
  require_valid(version >= 1, "it is damaged: there is no format version 0");
  require_valid(version <= kRecordVersion, "its format version is ", version,
                ", newer than version ", kRecordVersion,
                " that this release reads; upgrade pagedkv");
}

std::span<const std::byte> RecordReader::fetch(int64_t from, int64_t size, Buffer& scratch) const {
  if (file_ == nullptr) return memory_.subspan(from, size);
  file_->read(from, scratch.resize(size));
  return scratch.bytes();
}

std::span<const std::byte> RecordReader::read(const PlacedTensor& tensor, int64_t first_row,
                                              int64_t rows, Buffer& scratch) const {
  const auto data = fetch(offset(tensor, first_row), rows * tensor.row_bytes, scratch);
  for_each_piece(tensor, first_row, data, [&](int64_t index, std::span<const std::byte> piece) {
    require_valid(checksums_[index] == checksum(piece), "it is damaged: a checksum of tensor ",
                  tensor.name, " does not match");
  });
  return data;
}

std::vector<int64_t> RecordReader::read_integers(const std::string& name, int64_t columns) const {
  const PlacedTensor& list = tensor(name);
  std::vector<int64_t> shape = {list.shape[0]};
  if (columns > 0) shape.push_back(columns);
  require_valid(list.dtype == DType::kInt64 && list.shape == shape, "it is damaged: tensor ", name,
                " has the wrong type or shape");
  Buffer scratch;
  const auto data = read(list, 0, list.shape[0], scratch);
  std::vector<int64_t> values(data.size() / sizeof(int64_t));
  std::ranges::copy(data, std::as_writable_bytes(std::span(values)).begin());
  return values;
}

void RecordReader::expect(std::span<const TensorEntry> expected) const {
  for (const TensorEntry& entry : expected) {
    const PlacedTensor& found = tensor(entry.name);
    require_valid(found.dtype == entry.dtype && found.shape == entry.shape,
                  "it is damaged: tensor ", entry.name, " has the wrong type or shape");
  }
  require_valid(tensors_.size() == expected.size() + 1,
                "it is damaged: it has tensors of no known use");
}

void RecordReader::verify() const {
  constexpr int64_t kBytesAtOnce = 256 << 10;
  Buffer scratch;
  for (const PlacedTensor& each : tensors_) {
    if (piece_count(each) == 0) continue;
    const int64_t step = round_up(ceil_div(kBytesAtOnce, each.row_bytes), each.piece_rows);
    for (int64_t row = 0; row < each.shape[0]; row += step) {
      read(each, row, std::min(step, each.shape[0] - row), scratch);
    }
  }
}

}  // namespace pagedkv
