// A build of the core alone forks and reuses, and refuses what needs records.
#include <pagedkv/pagedkv.h>

#include <array>
#include <iostream>
#include <numeric>
#include <string_view>
#include <vector>

namespace {

class EmptyStore : public pagedkv::Store {
  using Keys = std::span<const std::string>;
  std::vector<Status> contains(Keys) override { return {}; }
  std::vector<Status> get(Keys, const Buffers&) override { return {}; }
  std::vector<Status> put(Keys, std::span<const Bytes>) override { return {}; }
};

bool is_refused(const auto& call) {
  try {
    call();
  } catch (const pagedkv::InvalidArgument& error) {
    return std::string_view(error.what()).find("PAGEDKV_CORE_ONLY") != std::string_view::npos;
  }
  return false;
}

}  // namespace

int main() {
  using namespace pagedkv;
  const Layer layer{.query_heads = 1, .kv_heads = 1, .head_dim = 64, .format = Format::kFloat32};
  CacheOptions options{.layers = {layer}, .memory = 16 << 20, .model_id = "model"};
  Cache cache(options);
  std::vector<Token> tokens(100);
  std::iota(tokens.begin(), tokens.end(), 0);
  std::vector<float> twos(tokens.size() * 64, 2), out(twos.size());
  const TensorView qkv(twos.data(), DType::kFloat32, {100, 1, 64});

  Sequence prompt = cache.sequence();
  Step step = cache.step(std::array{Append{.sequence = &prompt, .tokens = tokens}});
  step.attend(0, qkv, qkv, qkv, {out.data(), DType::kFloat32, {100, 1, 64}});
  step.commit();
  options.stores = {std::make_shared<EmptyStore>()};

  const std::array checks{
      out.back() > 1.999F && out.back() < 2.001F,
      prompt.fork(37).length() == 37,
      cache.sequence(tokens).length() == 99,
      is_refused([&] { prompt.save("record"); }),
      is_refused([&] { static_cast<void>(cache.load("record")); }),
      is_refused([&] { const Cache with_store(options); }),
  };
  int status = 0;
  for (size_t i = 0; i < checks.size(); ++i) {
    if (checks[i]) continue;
    std::cerr << "check " << i << " failed\n";
    status = 1;
  }
  return status;
}
