#include "lines.h"

#include <rapidjson/encodedstream.h>

#include <array>
#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "../system.h"
#include "pagedkv/error.h"

namespace pagedkv::cli {
namespace {

constexpr char32_t kByteOrderMark = 0xfeff;
constexpr char32_t kReplacementCharacter = 0xfffd;
constexpr char32_t kFirstByteOfGzip = 0x1f;

[[noreturn]] void cannot_read(const std::string& name) {
  const int code = errno;
  throw IoError("cannot read " + name + ": " + std::generic_category().message(code), code);
}

int leave_open(std::FILE* /*file*/) { return 0; }

/// A string as a RapidJSON output stream.
struct StringSink {
  void Put(char byte) { text += byte; }
  std::string& text;
};

}  // namespace

/// A file as a RapidJSON byte stream. RapidJSON's own cannot tell a zero byte from the end of the
/// file, and ignores read errors.
class ByteStream {
 public:
  using Ch = char;

  ByteStream(std::FILE* file, const std::string& name) : file_(file), name_(name) { refill(); }

  /// The first four bytes, before any is taken. A shorter file is padded with zeros.
  [[nodiscard]] const char* Peek4() const { return buffer_.data(); }

  /// Returns 0 past the end.
  char Take() {
    if (next_ == size_) refill();
    return past_end() ? '\0' : buffer_[next_++];
  }

  [[nodiscard]] bool past_end() const { return size_ == 0; }

 private:
  void refill() {
    next_ = 0;
    size_ = std::feof(file_) != 0 ? 0 : std::fread(buffer_.data(), 1, buffer_.size(), file_);
    if (std::ferror(file_) != 0) cannot_read(name_);
  }

  std::FILE* file_;
  const std::string& name_;
  std::array<char, 4096> buffer_{};
  size_t next_ = 0;
  size_t size_ = 0;
};

/// The characters of a file. RapidJSON finds the encoding, and decodes.
class LineReader::Decoder {
 public:
  Decoder(std::FILE* file, const std::string& name) : bytes_(file, name), units_(bytes_) {}

  [[nodiscard]] bool at_end() const { return units_.Peek() == 0 && bytes_.past_end(); }

  char32_t next() {
    if (units_.Peek() < 0x80) return units_.Take();
    unsigned character = 0;
    return rapidjson::AutoUTF<unsigned>::Decode(*this, &character) ? character
                                                                   : kReplacementCharacter;
  }

  // What `Decode` reads from. It gets no ASCII, so a broken character cannot swallow the quote or
  // the line ending that follows it.
  using Ch = unsigned;
  [[nodiscard]] rapidjson::UTFType GetType() const { return units_.GetType(); }
  unsigned Take() { return units_.Peek() < 0x80 ? 0 : units_.Take(); }

 private:
  ByteStream bytes_;
  rapidjson::AutoUTFInputStream<unsigned, ByteStream> units_;
};

LineReader::LineReader(const std::string& path)
    : name_(path == "-" ? "standard input" : path),
      file_(path == "-" ? stdin : std::fopen(path.c_str(), "rb"),
            path == "-" ? leave_open : std::fclose) {
  if (file_ == nullptr) cannot_read(name_);
  decoder_ = std::make_unique<Decoder>(file_.get(), name_);
}

LineReader::~LineReader() = default;

LineReader::Stop LineReader::read_line(std::string& text, size_t& room) {
  ++number_;
  StringSink sink{text};
  while (!decoder_->at_end()) {
    const char32_t character = decoder_->next();
    if (std::exchange(after_return_, character == '\r') && character == '\n') continue;
    if (character == '\n' || character == '\r') return Stop::kLineEnd;
    if (character == kFirstByteOfGzip && number_ == 1 && text.empty()) {
      refuse("the file looks compressed; pipe it in through zcat");
    }
    // The limit is in characters, which may take more bytes in UTF-8 than in the file.
    if (room-- == 0) return Stop::kLimit;
    if (character == 0) refuse("it holds a zero byte; give a text file");
    // Files that were joined have a byte order mark at the start of each.
    if (character != kByteOrderMark) rapidjson::UTF8<>::Encode(sink, character);
  }
  return Stop::kFileEnd;
}

bool LineReader::next(std::string& line) {
  for (Stop stop = Stop::kLineEnd; stop == Stop::kLineEnd;) {
    line.clear();
    size_t room = kMaxMiB << 20;
    stop = read_line(line, room);
    if (stop == Stop::kLimit) {
      refuse("it is longer than the limit of " + std::to_string(kMaxMiB) +
             " MiB; put each request on a line of its own");
    }
    if (line.find_first_not_of(" \t") != std::string::npos) return true;
  }
  return false;
}

bool LineReader::read_all(std::string& text) {
  for (size_t room = kMaxMiB << 20;; text += '\n') {
    const Stop stop = read_line(text, room);
    if (stop != Stop::kLineEnd) return stop == Stop::kFileEnd;
    if (room-- == 0) return false;
  }
}

void LineReader::refuse(const std::string& cause) const {
  throw std::runtime_error(name_ + ", line " + std::to_string(number_) + ": " + cause);
}

std::optional<double> LineReader::progress() const {
  const int64_t size = size_of_file(file_.get());
  if (size == 0) return std::nullopt;
  return static_cast<double>(std::ftell(file_.get())) / static_cast<double>(size);
}

}  // namespace pagedkv::cli
