#include "cuda/ops/engine.h"

#include <algorithm>
#include <cmath>

#include "cuda/ops/fixture.h"

namespace pagedkv::test {
namespace {

constexpr int64_t kTokenSize = Engine::kKvHeads * Engine::kDim;
constexpr int64_t kRowSize = Engine::kHeads * Engine::kDim;

TensorView list(const Ints& items) { return {items.data(), DType::kInt64, {std::ssize(items)}}; }

TensorView table(const Ints& items) {
  return {items.data(), DType::kInt64, {std::ssize(items) / Engine::kBlocks, Engine::kBlocks}};
}

template <class T>
void send(const std::vector<T>& from, const DeviceArray<T>& to) {
  must(cudaMemcpy(to.data(), from.data(), from.size() * sizeof(T), cudaMemcpyHostToDevice));
  must(cudaStreamSynchronize(nullptr));
}

}  // namespace

Engine::Halves::Halves(int64_t count, Random& random) : values(random.values(count)), gpu(count) {
  for (double& x : values) x = round_to(DType::kFloat16, x);
  send();
}

void Engine::Halves::send() const {
  std::vector<uint16_t> bits(values.size());
  for (size_t i = 0; i < bits.size(); ++i) {
    encode(DType::kFloat16, values[i], reinterpret_cast<std::byte*>(&bits[i]));
  }
  test::send(bits, gpu);
}

Engine::Engine()
    : keys_(kBlocks * kBlockSize * kTokenSize, random_),
      values_(kBlocks * kBlockSize * kTokenSize, random_),
      q_(kRows * kRowSize, random_),
      k_(kRows * kTokenSize, random_),
      v_(kRows * kTokenSize, random_),
      out_(kRows * kRowSize, random_) {
  std::ranges::fill(out_.values, kUntouched);
}

int64_t Engine::slot(size_t request, int64_t position) const {
  return tables[request * kBlocks + position / kBlockSize] * kBlockSize + position % kBlockSize;
}

void Engine::prepare(const std::vector<Growth>& batch) {
  must(cudaStreamSynchronize(stream.get()));
  Ints free = distinct(random_, kBlocks, kBlocks);
  starts = {0};
  lengths.clear();
  tables.assign(batch.size() * kBlocks, -1);
  host_slots_.clear();
  for (size_t request = 0; request < batch.size(); ++request) {
    const auto [before, count, shared, begins_apart] = batch[request];
    starts.push_back(starts.back() + count);
    lengths.push_back(before + count);
    for (int64_t i = 0; i * kBlockSize < before + count; ++i) {
      const bool is_own = i >= shared || (i == 0 && begins_apart);
      tables[request * kBlocks + i] = is_own ? free.at(free.size() - 1) : tables[i];
      if (is_own) free.pop_back();
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = std::ssize(host_slots_) * kTokenSize;
      const int64_t stored = host_slots_.emplace_back(slot(request, before + i)) * kTokenSize;
      std::copy_n(&k_.values[row], kTokenSize, &keys_.values[stored]);
      std::copy_n(&v_.values[row], kTokenSize, &values_.values[stored]);
    }
  }
  host_slots_.resize(kRows, -1);
  send(host_slots_, slots_);
  out_.send();
}

void Engine::set_new_value(int64_t token, double value) {
  v_.values[token * kTokenSize] = values_.values[host_slots_[token] * kTokenSize] = value;
  v_.send();
}

ops::AttentionPlan Engine::plan(ops::PlanOptions options) const {
  options.stream = stream.get();
  return ops::plan_attention(list(starts), list(lengths), table(tables), kBlockSize, options);
}

void Engine::refill(ops::AttentionPlan& plan) const {
  plan.refill(list(starts), list(lengths), table(tables), {.stream = stream.get()});
}

void Engine::enqueue(const ops::AttentionPlan& plan, int64_t rows, int64_t blocks,
                     Stream on) const {
  const auto view = [](const Halves& tensor, std::initializer_list<int64_t> shape) {
    return MutableTensorView(tensor.gpu.data(), DType::kFloat16, shape).on(Device::cuda(0));
  };
  const auto cache = [&](const Halves& tensor, int64_t count) {
    return view(tensor, {count, kBlockSize, kKvHeads, kDim});
  };
  const ops::Options options{.stream = on != nullptr ? on : stream.get()};
  ops::reshape_and_cache_flash(view(k_, {rows, kKvHeads, kDim}), view(v_, {rows, kKvHeads, kDim}),
                               cache(keys_, kBlocks), cache(values_, kBlocks),
                               TensorView(slots_.data(), DType::kInt64, {rows}).on(Device::cuda(0)),
                               "auto", 1.0F, 1.0F, options);
  ops::paged_attention(plan, view(q_, {rows, kHeads, kDim}), cache(keys_, blocks),
                       cache(values_, blocks), view(out_, {rows, kHeads, kDim}), {}, "auto", 1.0F,
                       1.0F, options);
}

Values Engine::output() const {
  Values values;
  for (const uint16_t bits : out_.gpu.read(stream.get())) {
    values.push_back(decode(DType::kFloat16, reinterpret_cast<const std::byte*>(&bits)));
  }
  return values;
}

Values Engine::expected() const {
  Values out(kRows * kRowSize, kUntouched);
  for (size_t request = 0; request < lengths.size(); ++request) {
    for (int64_t row = starts[request] * kHeads; row < starts[request + 1] * kHeads; ++row) {
      const int64_t seen = lengths[request] - (starts[request + 1] - row / kHeads) + 1;
      const double* query = &q_.values[row * kDim];
      double* sums = &out[row * kDim];
      std::fill_n(sums, kDim, 0);
      double total = 0;
      for (int64_t position = 0; position < seen; ++position) {
        const int64_t at =
            slot(request, position) * kTokenSize + row % kHeads / (kHeads / kKvHeads) * kDim;
        const double* key = &keys_.values[at];
        const double* value = &values_.values[at];
        double score = 0;
        for (int64_t i = 0; i < kDim; ++i) score += query[i] * key[i];
        const double weight = std::exp(score / std::sqrt(double{kDim}));
        total += weight;
        for (int64_t i = 0; i < kDim; ++i) sums[i] += weight * value[i];
      }
      for (int64_t i = 0; i < kDim; ++i) sums[i] /= total;
    }
  }
  return out;
}

testing::AssertionResult Engine::is_right() const {
  // Values are below 1. The weights and the output are each rounded by up to half a spacing.
  return agree(output(), expected(), {.absolute = spacing(DType::kFloat16)});
}

Graph::Graph(Stream stream, const std::function<void()>& enqueue) : stream_(stream) {
  must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  enqueue();
  cudaGraph_t captured = nullptr;
  must(cudaStreamEndCapture(stream, &captured));
  cudaGraphExec_t graph = nullptr;
  must(cudaGraphInstantiate(&graph, captured, 0));
  graph_.reset(graph);
  must(cudaGraphDestroy(captured));
}

}  // namespace pagedkv::test
