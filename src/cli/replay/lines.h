#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>
#include <string>

namespace pagedkv::cli {

/// Reads a text file line by line, in UTF-8, UTF-16 or UTF-32 and with any kind of line ending.
/// The lines come back as UTF-8. Bytes that cannot be decoded become U+FFFD: only numbers and field
/// names matter here, so a file in a legacy code page is still read rightly.
class LineReader {
 public:
  static constexpr size_t kMaxMiB = 16;  // Of a line, and of all that `read_all` reads.

  /// "-" is standard input. Errors: IoError, here and in `next`.
  explicit LineReader(const std::string& path);
  ~LineReader();

  /// Reads the next line that is not blank. Returns false at the end.
  bool next(std::string& line);

  /// Reads the rest, with "\n" between lines. Returns false as soon as that is past the limit.
  bool read_all(std::string& text);

  /// The number of the last line read, counted from 1.
  [[nodiscard]] int64_t number() const { return number_; }

  /// Throws `cause`, with the file's name and the number of the last line.
  [[noreturn]] void refuse(const std::string& cause) const;

  /// The share of the file that has been read, if the size is known.
  [[nodiscard]] std::optional<double> progress() const;

 private:
  class Decoder;

  enum class Stop : uint8_t { kLineEnd, kFileEnd, kLimit };

  /// Appends a line, and takes its characters from `room`.
  Stop read_line(std::string& text, size_t& room);

  std::string name_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  std::unique_ptr<Decoder> decoder_;
  bool after_return_ = false;
  int64_t number_ = 0;
};

}  // namespace pagedkv::cli
