// Prefills a prompt, decodes two branches of it in one batch, and reuses it for a later request.
#include <pagedkv/pagedkv.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <numeric>
#include <random>
#include <span>
#include <vector>

namespace {

constexpr int64_t kLayers = 4;
constexpr int64_t kQueryHeads = 8;
constexpr int64_t kKvHeads = 2;
constexpr int64_t kHeadDim = 64;

/// One forward pass. Random numbers stand in for the model's projections.
void forward(pagedkv::Cache& cache, std::span<const pagedkv::Append> batch) {
  static std::mt19937 generator;
  std::normal_distribution<float> normal;

  pagedkv::Step step = cache.step(batch);  // Reserves the pages, or throws OutOfPages.
  const int64_t tokens = std::ssize(step.positions());

  // Views may be strided, so q, k and v can be slices of one fused tensor.
  constexpr int64_t kRow = (kQueryHeads + 2 * kKvHeads) * kHeadDim;
  std::vector<float> qkv(tokens * kRow);
  const auto slice = [&](int64_t first_head, int64_t heads) {
    return pagedkv::TensorView(&qkv[first_head * kHeadDim], pagedkv::DType::kFloat32,
                               {tokens, heads, kHeadDim}, {kRow, kHeadDim, 1});
  };
  std::vector<float> out(tokens * kQueryHeads * kHeadDim);

  for (int64_t layer = 0; layer < kLayers; ++layer) {
    std::generate(qkv.begin(), qkv.end(), [&] { return normal(generator); });
    step.attend(layer, slice(0, kQueryHeads), slice(kQueryHeads, kKvHeads),
                slice(kQueryHeads + kKvHeads, kKvHeads),
                {out.data(), pagedkv::DType::kFloat32, {tokens, kQueryHeads, kHeadDim}});
  }
  step.commit();  // If an exception comes before this, every sequence stays as it was.
}

}  // namespace

int main() {
  const pagedkv::Layer layer{.query_heads = kQueryHeads,
                             .kv_heads = kKvHeads,
                             .head_dim = kHeadDim,
                             .format = pagedkv::Format::kFloat16,
                             .rope = pagedkv::Rope{}};
  pagedkv::Cache cache({.layers = std::vector(kLayers, layer), .memory = 64 << 20});

  std::vector<pagedkv::Token> prompt(100);
  std::iota(prompt.begin(), prompt.end(), 0);
  {
    pagedkv::Sequence first = cache.sequence();
    forward(cache, std::array{pagedkv::Append{.sequence = &first, .tokens = prompt}});

    pagedkv::Sequence second = first.fork();  // Shares the prompt's pages.
    for (int i = 0; i < 8; ++i) {
      forward(cache, std::array{pagedkv::Append{&first, 1}, pagedkv::Append{&second, 1}});
    }
    // The branches share three full pages, and each has a fourth of its own. A page is 64 KiB.
    std::cout << "two branches of " << first.length() << " tokens use "
              << cache.stats().used_bytes / 1024 << " KiB\n";
  }

  // Both branches are now closed. The prompt was stepped with its token ids, so its pages stay
  // cached, and a longer prompt that begins with it computes only the rest.
  prompt.resize(110, 7);
  pagedkv::Sequence later = cache.sequence(prompt);
  const int64_t hit = later.length();
  forward(cache, std::array{pagedkv::Append{.sequence = &later,
                                            .tokens = std::span(prompt).subspan(hit)}});
  std::cout << "a later request reused " << hit << " of " << later.length() << " tokens\n";
}
