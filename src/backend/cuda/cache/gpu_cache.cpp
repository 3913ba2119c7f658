#include "backend/cuda/cache/gpu_cache.h"

#include <algorithm>
#include <numbers>
#include <numeric>

namespace pagedkv::cuda {
namespace {

/// A plan takes 40 bytes for each page that it reads, and about 100 for each new token.
int64_t upload_bytes_for(int64_t memory) {
  return std::clamp<int64_t>(memory / 64, 256 << 10, 8 << 20);
}

std::vector<Stripe> list_stripes(const Model& model, std::byte* memory) {
  std::vector<Stripe> stripes;
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const LayerSpec& spec = model.layers[i];
    if (spec.owner != i) continue;
    const LayerLayout layer(view_in_pages(spec, model.page_size, memory), {});
    for (int plane = 0; plane < layer.planes(); ++plane) {
      const PlaneLayout& rows = plane == 0 ? layer.keys : layer.values;
      const auto add = [&](int64_t offset, int32_t slot_bytes) {
        stripes.push_back({offset, rows.head_stride, layer.kv_heads, slot_bytes, spec.group});
      };
      add(rows.data - memory, rows.code_bytes);
      if (rows.affine_bytes > 0) add(rows.data - memory + rows.affines, rows.affine_bytes);
    }
  }
  return stripes;
}

/// The size of a slab is a multiple of one of the page sizes, so their greatest common divisor
/// divides every address.
int64_t alignment_of_pages(const Model& model) {
  int64_t alignment = model.snapshot_bytes;
  for (const GroupSpec& group : model.groups) alignment = std::gcd(alignment, group.page_bytes);
  return alignment;
}

}  // namespace

GpuCache::GpuCache(const Model& described, int64_t bytes, int index)
    : model(described),
      device(index),
      memory(allocate_device(bytes)),
      transfers(make_stream()),
      upload_bytes(upload_bytes_for(bytes)) {
  std::vector<double> turns;
  std::vector<float> constants;
  for (const LayerSpec& layer : model.layers) {
    constants.insert(constants.end(), layer.key_center.begin(), layer.key_center.end());
    constants.insert(constants.end(), layer.key_spread.begin(), layer.key_spread.end());
    for (const double radians : layer.rotation.frequencies) {
      turns.push_back(radians / (2 * std::numbers::pi));
    }
  }
  std::vector<std::byte> initial(model.snapshot_bytes);
  for (const StateSpec& state : model.states) {
    std::ranges::copy(state.state.initial, initial.begin() + state.offset);
  }
  const std::vector<Stripe> stripes = list_stripes(model, memory.get());
  UploadList arrays;
  const auto turns_place = arrays.add(turns);
  const auto constants_place = arrays.add(constants);
  const auto initial_place = arrays.add(initial);
  const auto stripes_place = arrays.add(stripes);
  const Upload& upload = tables.emplace(uploads, arrays, transfers.get());
  check(cudaStreamSynchronize(transfers.get()), "upload the model's tables");

  pages = {memory.get(), upload[stripes_place], std::ssize(stripes)};
  initial_states = upload[initial_place];
  const double* next_turns = upload[turns_place];
  const float* next_constants = upload[constants_place];
  const Chip chip(device);
  int64_t part_bytes = 0;
  for (const LayerSpec& layer : model.layers) {
    const Rotation& rotation = layer.rotation;
    const RopeLayout rope{next_turns, static_cast<int32_t>(rotation.frequencies.size()),
                          static_cast<int32_t>(rotation.first), rotation.interleaved,
                          rotation.by_rank};
    KvView view = view_in_pages(layer, model.page_size, memory.get());
    if (const size_t count = layer.key_center.size(); count > 0) {
      view.normalization = {next_constants, next_constants + count};
      next_constants += 2 * count;
    }
    const Launcher& launcher = launchers.emplace_back(
        layers.emplace_back(view, rope), layer.query_heads, alignment_of_pages(model), chip);
    launcher.load_kernels();
    part_bytes = std::max(part_bytes, launcher.part_bytes(launcher.shape().reserved_parts()));
    next_turns += rope.pairs;
  }
  load_page_kernels();
  parts.reserve(part_bytes);
  uploads.reserve(upload_bytes);
}

}  // namespace pagedkv::cuda
