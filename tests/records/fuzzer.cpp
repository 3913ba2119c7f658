#include "records/fuzzer.h"

#include <array>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "records/fixtures.h"
#include "store/digest.h"
#include "store/record/record.h"

namespace pagedkv::test {
namespace {

constexpr int64_t kDim = 4;
constexpr int64_t kLayers = 2;

Cache make_cache(bool with_state, int64_t page_size) {
  const Layer full{.query_heads = 1, .kv_heads = 1, .head_dim = kDim, .format = Format::kFloat16};
  Layer windowed = full;
  windowed.window = 5;
  windowed.rope = Rope{.by_rank = true};
  CacheOptions options{.layers = {full, windowed},
                       .memory = 1 << 16,
                       .page_size = page_size,
                       .rewind = 2,
                       .threads = 1};
  if (with_state) options.states = {{.shape = {kDim}}};
  return Cache(options);
}

void append(Cache& cache, Sequence& sequence, int64_t count, bool with_state,
            std::span<const Range> ranges = {}) {
  std::vector<Token> ids(count);
  std::iota(ids.begin(), ids.end(), sequence.length());
  const std::vector<float> ones(count * kDim, 1);
  std::vector<float> out(ones.size());
  const TensorView in(ones.data(), DType::kFloat32, {count, 1, kDim});
  Step step =
      cache.step(std::array{Append{.sequence = &sequence, .tokens = ids, .bidirectional = ranges}});
  for (int64_t layer = 0; layer < kLayers; ++layer) {
    step.attend(layer, in, in, in, {out.data(), DType::kFloat32, {count, 1, kDim}});
  }
  if (with_state) {
    step.state(0, {out.data(), DType::kFloat32, {1, kDim}});
    step.set_state(0, {ones.data(), DType::kFloat32, {1, kDim}});
  }
  step.commit();
}

void use(Cache& cache, Sequence sequence, bool with_state) {
  std::vector<Token> prompt = sequence.tokens();
  prompt.push_back(0);
  Sequence hit = cache.sequence(prompt);
  append(cache, hit, 2, with_state);
  for (const int64_t at : {sequence.length() / 2, std::max<int64_t>(sequence.length() - 1, 0)}) {
    Sequence fork = sequence.fork(sequence.rewind_point(at));
    append(cache, fork, 1, with_state);
  }
  append(cache, sequence, 7, with_state);
}

const std::filesystem::path& record_path() {
  static const Scratch scratch;
  static const std::filesystem::path path = scratch / "record";
  return path;
}

class Sealer : RecordLayout {
 public:
  /// Errors: BadRecord where the header is too broken to find the checksums.
  explicit Sealer(std::string& bytes) {
    uint64_t length = 0;
    if (bytes.size() < sizeof length) return;
    std::memcpy(&length, bytes.data(), sizeof length);
    if (length > bytes.size() - sizeof length) return;
    data_offset_ = static_cast<int64_t>(sizeof length + length);
    place(parse_header(std::string_view(bytes).substr(sizeof length, length)));
    if (this->bytes() > 1 << 20) return;
    bytes.resize(this->bytes());
    const PlacedTensor& table = tensor("checksums");
    const auto seal = [&](int64_t index, int64_t start, int64_t stop) {
      const uint64_t sum = checksum(bytes_of(bytes).subspan(start, stop - start));
      std::memcpy(&bytes[offset(table, index)], &sum, sizeof sum);
    };
    seal(0, 0, data_offset_);
    for (const PlacedTensor& each : tensors()) {
      for (int64_t row = 0; &each != &table && row < each.shape[0]; row += each.piece_rows) {
        seal(each.first_checksum + row / each.piece_rows, offset(each, row),
             offset(each, std::min(row + each.piece_rows, each.shape[0])));
      }
    }
  }
};

}  // namespace

std::vector<std::string> fuzzer_seeds() {
  std::vector<std::string> seeds;
  for (const bool with_state : {false, true}) {
    Cache cache = make_cache(with_state, 4);
    Sequence sequence = cache.sequence({}, {"scope"});
    const auto save_after = [&](int64_t count, std::span<const Range> ranges = {}) {
      append(cache, sequence, count, with_state, ranges);
      sequence.save(record_path());
      seeds.push_back(read_file(record_path()));
    };
    save_after(11);
    save_after(7, std::array<Range, 2>{{{1, 4}, {4, 6}}});
    if (!with_state) sequence.keep(std::array<Range, 2>{{{0, 3}, {6, 10}}});
    save_after(1);
    sequence.slide(6, 2);
    save_after(9);
  }
  return seeds;
}

std::string with_right_checksums(std::string bytes) {
  try {
    const Sealer sealer(bytes);
  } catch (const BadRecord&) {
    return bytes;
  }
  return bytes;
}

bool try_record(const std::string& bytes) {
  try {
    RecordReader(bytes_of(bytes)).verify();
  } catch (const BadRecord&) {
    return false;
  }
  write_file(record_path(), bytes);
  const bool with_state = bytes.find("states.0") != std::string::npos;
  Cache cache = make_cache(with_state, 3);
  bool loaded = false;
  try {
    (void)inspect_record(record_path());
    const Sequence first = cache.load(record_path());
    loaded = true;
    use(cache, cache.load(record_path()), with_state);  // This one shares pages.
  } catch (const BadRecord&) {
    if (loaded) std::abort();
  } catch (const OutOfPages&) {
    loaded = false;
  }
  if (cache.stats().used_bytes != 0) std::abort();
  return loaded;
}

}  // namespace pagedkv::test

/// Adds the seeds to the corpus, which is the last argument.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  const std::filesystem::path corpus = (*arguments)[*count - 1];
  if (!std::filesystem::is_directory(corpus)) return 0;
  int number = 0;
  for (const std::string& seed : pagedkv::test::fuzzer_seeds()) {
    pagedkv::test::write_file(corpus / ("seed-" + std::to_string(++number)), seed);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const std::string bytes(data, size);
  if (!pagedkv::test::try_record(bytes)) {
    pagedkv::test::try_record(pagedkv::test::with_right_checksums(bytes));
  }
  return 0;
}
