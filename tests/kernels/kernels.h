#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "support/harness.h"

namespace pagedkv::test {

using testing::Message;

inline constexpr std::array kCompressed = {Format::kFloat8E4M3, Format::kFloat8E5M2, Format::kInt8,
                                           Format::kInt4};

/// Runs a test once on each set of kernels: each CPU target that this machine has, or CUDA's two.
class Kernels : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  void TearDown() override;

 private:
  std::string previous_;
};

/// A prefill, a step that mixes a decode with a chunk and a new prompt, a decode, and reads.
void exercise(const CacheOptions& options, const Calls& calls = {});

/// Expects that no cache can be made of `layers`, with `word` in the message.
void expect_refused(const std::vector<Layer>& layers, const std::string& word);

}  // namespace pagedkv::test
