// The operator that stores tokens in vLLM's latent cache.
#include "cuda/ops/fixture.h"
#include "cuda/ops/float8.h"

namespace pagedkv::test {
namespace {

class Concat : public OperatorTest {
 protected:
  static constexpr int64_t kBlocks = 4;
  static constexpr int64_t kBlockSize = 3;

  struct Case {
    Ints slots{5, 6, 7, -1, 0, 11};
    DType dtype = DType::kFloat16;
    int64_t lora = 32;
    int64_t rope = 8;
    int64_t padding = 0;
    const Float8* float8 = nullptr;
    float scale = 0.7F;
  };

  Call make(const Case& c) {
    clear();
    const int64_t tokens = std::ssize(c.slots);
    const Array& kv_c = data(c.dtype, {tokens + 1, c.lora}, c.padding);
    const Array& k_pe = data(c.dtype, {tokens, c.rope});
    Array& cache = data(c.float8 != nullptr ? DType::kUInt8 : c.dtype,
                        {kBlocks, kBlockSize, c.lora + c.rope}, c.padding);
    for_each_index({tokens, c.lora + c.rope}, [&](const Ints& i) {
      const int64_t slot = c.slots[i[0]];
      if (slot < 0 || slot >= kBlocks * kBlockSize || c.scale <= 0) return;
      const Array& source = i[1] < c.lora ? kv_c : k_pe;
      const Ints from{i[0], i[1] < c.lora ? i[1] : i[1] - c.lora};
      const Ints to{slot / kBlockSize, slot % kBlockSize, i[1]};
      if (c.float8 == nullptr) return cache.expect(to, source, from);
      const std::byte* element = &source.before[source.offset(from)];
      const auto x = static_cast<float>(decode(c.dtype, element));
      cache.expected[cache.offset(to)] = (element[size_of(c.dtype) - 1] & std::byte{0x80}) |
                                         std::byte{c.float8->unsigned_code(x / c.scale)};
    });
    const Array& mapping = indexes(c.slots);
    const Array& scale = scales({c.scale});
    const char* format = c.float8 != nullptr ? c.float8->name : "auto";
    return [&, format](const ops::Options& options) {
      ops::concat_and_cache_mla(kv_c.view, k_pe.view, cache.view, mapping.view, format, scale.view,
                                options);
    };
  }

  const Float8 e4m3_{true};
  const Float8 e5m2_{false};
};

TEST_F(Concat, EveryTypeAndWidthOfAccess) {
  const std::vector<Case> cases{{},
                                {.slots = {}},
                                {.dtype = DType::kBFloat16, .lora = 512, .rope = 64, .padding = 8},
                                {.dtype = DType::kFloat32, .lora = 7, .rope = 4, .padding = 1},
                                {.rope = 0},
                                {.lora = 512, .rope = 64, .float8 = &e4m3_},
                                {.dtype = DType::kBFloat16, .lora = 5, .float8 = &e5m2_},
                                {.dtype = DType::kFloat32, .rope = 0, .float8 = &e4m3_}};
  for (size_t i = 0; i < cases.size(); ++i) {
    SCOPED_TRACE(i);
    check(make(cases[i]));
  }
}

TEST_F(Concat, BadSlotsAndScalesAreReported) {
  check_fault(make({.slots = {3, 12, 4}}), "concat_and_cache_mla: slot_mapping[1] is 12");
  check_fault(make({.slots = {3, 4, 3}}), "is 3, as is another entry", true);
  check_fault(make({.float8 = &e4m3_, .scale = -1}), "scale[0] is -1");
}

}  // namespace
}  // namespace pagedkv::test
