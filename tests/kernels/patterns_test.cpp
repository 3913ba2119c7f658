// Chunks, bidirectional ranges and ALiBi in the kernels of a cache.
#include "kernels/kernels.h"

namespace pagedkv::test {
namespace {

Scoring with_alibi(Scoring scoring = {}) {
  scoring.alibi_slopes = {0.5, 0.25, 0.03125, 0};
  return scoring;
}

/// Ranges that touch, that cross pages and tiles, and that share a batch with causal tokens.
void exercise_ranges(const Layer& layer, const Calls& calls = {}) {
  Harness harness(one_layer(layer), calls);
  Twin first = harness.sequence();
  harness.run({{.twin = &first, .count = 75, .bidirectional = {{3, 6}, {6, 70}}}});
  Twin second = first.fork();
  Twin third = first.fork();
  harness.run({{&first, 1},
               {.twin = &second, .count = 3, .bidirectional = {{0, 3}}},
               {.twin = &third, .count = 20, .bidirectional = {{1, 19}}}});
}

TEST_P(Kernels, ChunksHideEarlierKeysInEveryFormat) {
  for (const Format format : kFormats) {
    SCOPED_TRACE(Message() << static_cast<int>(format));
    exercise(one_layer(
        {.query_heads = 4, .kv_heads = 2, .head_dim = 32, .format = format, .chunk = 11}));
  }
}

TEST_P(Kernels, RangesSeeAheadInEveryFormat) {
  for (const Format format : kFormats) {
    SCOPED_TRACE(Message() << static_cast<int>(format));
    exercise_ranges({2, 1, 32, format});
  }
}

TEST_P(Kernels, RangesKeepToWindowsAndChunks) {
  const Layer full{2, 1, 32, Format::kFloat16};
  Layer layer = full;
  layer.window = 9;
  exercise_ranges(layer);
  layer.chunk = 40;
  exercise_ranges(layer);
  exercise_ranges(full, {.scoring = {.causal = true}});
}

TEST_P(Kernels, OneStepAttendsBothWithAndWithoutItsRanges) {
  const Layer layer{2, 1, 32, Format::kFloat16};
  Harness harness(one_layer(layer));
  Twin twin = harness.filled(5);
  Forward forward = harness.begin({{.twin = &twin, .count = 30, .bidirectional = {{2, 25}}}});
  for (const bool causal : {true, false, true}) {
    harness.calls().scoring.causal = causal;
    forward.attend(0);
  }
}

TEST_P(Kernels, AlibiWorksInEveryFormat) {
  for (const Format format : kFormats) {
    SCOPED_TRACE(Message() << static_cast<int>(format));
    exercise(one_layer({4, 2, 32, format}), {.scoring = with_alibi()});
  }
}

TEST_P(Kernels, AlibiFollowsTheSoftcapAndTheKeyCenter) {
  const CacheOptions options = one_layer(normalized({4, 2, 32, Format::kInt8}));
  exercise(options, {.scoring = with_alibi({.softcap = 1.5F})});
  exercise(options,
           {.layout = Layout::kSpaced, .scoring = with_alibi({.sink_logits = {1, -2, 3, 0.5}})});
}

TEST_P(Kernels, AlibiCountsPositionsInRangesTreesAndSlides) {
  const Layer layer{4, 2, 16, Format::kFloat16};
  exercise_ranges(layer, {.scoring = with_alibi()});
  Harness harness(one_layer(layer), {.scoring = with_alibi()});
  Twin tree = harness.filled(80);
  Twin slid = tree.fork();
  slid.slide(12, 3);
  Twin plain = tree.fork();
  harness.run(
      {{.twin = &tree, .count = 6, .parents = {-1, -1, 0, 1, 1, 4}, .accept = Indexes{1, 4}},
       {&slid, 3},
       {&plain, 1}});
}

}  // namespace
}  // namespace pagedkv::test
