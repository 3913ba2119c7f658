// The C++ interface, which is permanent. This file stops compiling or linking, or its test fails,
// when a name, a signature, a default, or the type or order of fields changes. Lines may be added.
// tests/python/test_cpp_interface.py fails for a name of the headers that is missing here.
#include <gtest/gtest.h>
#include <pagedkv/pagedkv.h>

#include <cstddef>
#include <type_traits>

#pragma GCC diagnostic ignored "-Winvalid-offsetof"

namespace pagedkv::test {
namespace {

using std::optional;
using std::span;
using std::string;
using std::vector;
using In = const TensorView&;
using Out = const MutableTensorView&;
using MaybeIn = const optional<TensorView>&;
using Path = const std::filesystem::path&;
using Ints = span<const int64_t>;

template <class Type, class Struct>
constexpr size_t field(Type Struct::*, size_t offset) {
  return offset;
}

/// Braced lists depend on the order of fields, so new ones go at the end.
constexpr bool in_order(std::initializer_list<size_t> offsets) {
  return *offsets.begin() == 0 && std::is_sorted(offsets.begin(), offsets.end());
}

#define FIELD(name, ...) field<__VA_ARGS__>(&S::name, offsetof(S, name))
#define STRUCT(Name, ...) static_assert([]<class S = Name>() { return in_order({__VA_ARGS__}); }())

// clang-format off
STRUCT(Device, FIELD(kind, Device::Kind), FIELD(index, int32_t));
STRUCT(TensorView, FIELD(data, const void*), FIELD(dtype, DType), FIELD(rank, size_t),
       FIELD(shape, std::array<int64_t, 8>), FIELD(strides, std::array<int64_t, 8>),
       FIELD(device, Device));
STRUCT(MutableTensorView, FIELD(data, void*));
STRUCT(Rope, FIELD(theta, double), FIELD(scale, double), FIELD(frequencies, vector<double>),
       FIELD(dim, optional<int64_t>), FIELD(interleaved, bool), FIELD(by_rank, bool));
STRUCT(Layer, FIELD(query_heads, int64_t), FIELD(kv_heads, int64_t), FIELD(head_dim, int64_t),
       FIELD(format, Format), FIELD(value_dim, optional<int64_t>),
       FIELD(value_format, optional<Format>), FIELD(key_scale, optional<float>),
       FIELD(value_scale, optional<float>), FIELD(window, optional<int64_t>),
       FIELD(rope, optional<Rope>), FIELD(latent, bool), FIELD(shares, optional<int64_t>),
       FIELD(key_center, vector<float>), FIELD(key_spread, vector<float>),
       FIELD(chunk, optional<int64_t>));
STRUCT(State, FIELD(shape, vector<int64_t>), FIELD(dtype, DType),
       FIELD(initial, vector<std::byte>));
STRUCT(Spill, FIELD(directory, std::filesystem::path), FIELD(size, int64_t));
STRUCT(CacheOptions, FIELD(layers, vector<Layer>), FIELD(memory, int64_t),
       FIELD(states, vector<State>), FIELD(page_size, int64_t), FIELD(rewind, int64_t),
       FIELD(device, string), FIELD(threads, int64_t), FIELD(executor, std::shared_ptr<Executor>),
       FIELD(spill, optional<Spill>), FIELD(model_id, string),
       FIELD(stores, vector<std::shared_ptr<Store>>));
STRUCT(LookupOptions, FIELD(scope, string), FIELD(limit, optional<int64_t>), FIELD(stores, bool));
STRUCT(Append, FIELD(sequence, Sequence*), FIELD(count, int64_t), FIELD(tokens, span<const Token>),
       FIELD(parents, Ints), FIELD(bidirectional, span<const Range>));
STRUCT(StepOptions, FIELD(per_token, bool), FIELD(stream, Stream));
STRUCT(Stats, FIELD(page_size, int64_t), FIELD(used_bytes, int64_t), FIELD(cached_bytes, int64_t),
       FIELD(free_bytes, int64_t), FIELD(spilled_bytes, int64_t), FIELD(lookup_tokens, int64_t),
       FIELD(hit_tokens, int64_t), FIELD(evicted_pages, int64_t), FIELD(store_errors, int64_t));
STRUCT(Range, FIELD(start, int64_t), FIELD(stop, int64_t));
STRUCT(AttendOptions, FIELD(scale, optional<float>), FIELD(softcap, optional<float>),
       FIELD(sink_logits, optional<TensorView>), FIELD(lse, optional<MutableTensorView>),
       FIELD(alibi_slopes, optional<TensorView>), FIELD(ignore_bidirectional, bool));
STRUCT(Accept, FIELD(sequence, const Sequence*), FIELD(indexes, Ints));
STRUCT(PageTable, FIELD(copies, vector<std::array<int64_t, 2>>), FIELD(slots, vector<int64_t>),
       FIELD(indptr, vector<int32_t>), FIELD(indices, vector<int32_t>),
       FIELD(last_page_len, vector<int32_t>));
STRUCT(DirectoryOptions, FIELD(size, int64_t));
STRUCT(BuildInfo, FIELD(version, string), FIELD(cpu_target, string),
       FIELD(cpu_targets, vector<string>), FIELD(back_ends, vector<string>),
       FIELD(available_cpus, int64_t), FIELD(memory_limit, int64_t));
STRUCT(RecordInfo::Tensor, FIELD(name, string), FIELD(dtype, string),
       FIELD(shape, vector<int64_t>));
STRUCT(RecordInfo, FIELD(version, int64_t), FIELD(kind, string), FIELD(model_id, string),
       FIELD(length, int64_t), FIELD(bytes, int64_t), FIELD(metadata, std::map<string, string>),
       FIELD(tensors, vector<RecordInfo::Tensor>));
STRUCT(ops::Options, FIELD(executor, Executor*), FIELD(stream, Stream));
STRUCT(ops::MlaCache<TensorView>, FIELD(kv_cache_block_offsets, TensorView),
       FIELD(primary_pools, span<const TensorView>), FIELD(secondary_pools, span<const TensorView>),
       FIELD(host_kv_cache_pool_mapping, TensorView),
       FIELD(kv_scale_orig_quant, optional<ops::Scale>),
       FIELD(kv_scale_quant_orig, optional<ops::Scale>));
STRUCT(ops::VisibleRanges, FIELD(starts, TensorView), FIELD(ranges, TensorView));
STRUCT(ops::PlanOptions, FIELD(causal, bool), FIELD(window, optional<int64_t>),
       FIELD(chunk, optional<int64_t>), FIELD(visible, optional<ops::VisibleRanges>),
       FIELD(max_tokens, optional<int64_t>), FIELD(max_blocks, optional<int64_t>),
       FIELD(stream, Stream));
STRUCT(ops::RefillOptions, FIELD(visible, optional<ops::VisibleRanges>), FIELD(stream, Stream));
STRUCT(ops::AttentionOptions, FIELD(scale, optional<float>), FIELD(softcap, optional<float>),
       FIELD(sink_logits, optional<TensorView>), FIELD(lse, optional<MutableTensorView>),
       FIELD(alibi_slopes, optional<TensorView>));
// clang-format on

template <class Enum>
constexpr bool numbered(int first, std::initializer_list<Enum> values) {
  return std::ranges::all_of(values,
                             [&](Enum value) { return static_cast<int>(value) == first++; });
}

static_assert(numbered(1,
                       {Format::kFloat32, Format::kFloat16, Format::kBFloat16, Format::kFloat8E4M3,
                        Format::kFloat8E5M2, Format::kInt8, Format::kInt4}));
static_assert(numbered(0, {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64,
                           DType::kFloat8E4M3, DType::kFloat8E5M2, DType::kInt8, DType::kInt16,
                           DType::kInt32, DType::kInt64, DType::kUInt8, DType::kUInt16,
                           DType::kUInt32, DType::kUInt64, DType::kBool}));
static_assert(numbered(0, {Device::Kind::kCpu, Device::Kind::kCuda}));
static_assert(numbered(0, {Store::Status::kFailed, Store::Status::kOk, Store::Status::kMissing}));

static_assert(std::is_same_v<Token, int64_t> && std::is_same_v<Stream, CUstream_st*>);
static_assert(std::is_same_v<TensorView, BasicTensorView<const void>> && TensorView::kMaxRank == 8);
static_assert(std::is_same_v<Store::Bytes, span<const std::byte>>);
static_assert(std::is_same_v<Store::Buffers, std::function<span<std::byte>(size_t, size_t)>>);
static_assert(std::is_same_v<ops::Scale, std::variant<float, TensorView>>);
static_assert(std::is_convertible_v<MutableTensorView, TensorView> &&
              !std::is_convertible_v<TensorView, MutableTensorView>);

template <class Base, class... Types>
constexpr bool kAllAre = (std::derived_from<Types, Base> && ...);
static_assert(kAllAre<std::runtime_error, Error> && kAllAre<Store, DirectoryStore, ValkeyStore>);
static_assert(kAllAre<Error, InvalidArgument, OutOfPages, CannotRewind, BadRecord, IoError>);

template <class... Types>
constexpr bool kMoveOnly = ((std::is_nothrow_move_constructible_v<Types> &&
                             std::is_nothrow_move_assignable_v<Types> &&
                             !std::is_copy_constructible_v<Types>)&&...);
static_assert(kMoveOnly<Cache, Sequence, Step, Prefetch>);
static_assert(std::copyable<ops::AttentionPlan>);

template <class... Types>
constexpr bool kComparable = (std::equality_comparable<Types> && ...);
static_assert(kComparable<Device, Range, Rope, Layer>);

using Keys = span<const string>;
using Statuses = vector<Store::Status>;

// What hosts have written must never become abstract.
struct HostStore : Store {
  Statuses contains(Keys) override { return {}; }
  Statuses get(Keys, const Buffers&) override { return {}; }
  Statuses put(Keys, span<const Bytes>) override { return {}; }
};
struct HostExecutor : Executor {
  void parallel_for(size_t, const std::function<void(size_t)>&) override {}
};
static_assert(!std::is_abstract_v<HostStore> && !std::is_abstract_v<HostExecutor>);

// Each takes the address of the overload with exactly this signature, so it must be exported too.
template <class Signature>
void function(Signature*) {}
template <class Signature, class Class>
void method(Signature Class::*) {}

[[gnu::used]] void signatures() {
  method<Sequence(span<const Token>, const LookupOptions&)>(&Cache::sequence);
  method<Sequence(Path)>(&Cache::load);
  method<int64_t(span<const Token>, const LookupOptions&) const>(&Cache::match);
  method<Prefetch(span<const Token>, const LookupOptions&)>(&Cache::prefetch);
  method<bool() const>(&Prefetch::done);
  method<void() const>(&Prefetch::wait);
  method<void()>(&Cache::flush);
  method<optional<string>() const>(&Cache::last_store_error);
  method<Step(span<const Append>, const StepOptions&)>(&Cache::step);
  method<bool(span<const Append>, const StepOptions&) const>(&Cache::fits);
  method<void()>(&Cache::drop_cached);
  method<Stats() const>(&Cache::stats);
  method<int64_t() const>(&Cache::page_count);

  method<int64_t() const>(&Sequence::length);
  method<vector<Token>() const>(&Sequence::tokens);
  method<Sequence(optional<int64_t>) const>(&Sequence::fork);
  method<void(int64_t)>(&Sequence::truncate);
  method<int64_t(int64_t) const>(&Sequence::rewind_point);
  method<void(int64_t, int64_t)>(&Sequence::slide);
  method<void(span<const Range>)>(&Sequence::keep);
  method<void(int64_t, Range, Out, Out, Stream) const>(&Sequence::read);
  method<void(Path) const>(&Sequence::save);
  method<void()>(&Sequence::close);
  method<bool() const>(&Sequence::is_open);

  method<vector<int64_t>() const>(&Step::positions);
  method<void(int64_t, In, MaybeIn)>(&Step::write);
  method<void(int64_t, In, MaybeIn, MaybeIn, Out, const AttendOptions&)>(&Step::attend);
  method<void(int64_t, Out) const>(&Step::state);
  method<void(int64_t, In)>(&Step::set_state);
  method<PageTable() const>(&Step::page_table);
  method<void(span<const Accept>)>(&Step::commit);
  method<void() noexcept>(&Step::abort);
  method<bool() const>(&Step::is_open);

  method<Statuses(Keys)>(&Store::contains);
  method<Statuses(Keys, const Store::Buffers&)>(&Store::get);
  method<Statuses(Keys, span<const Store::Bytes>)>(&Store::put);
  method<void(size_t, const std::function<void(size_t)>&)>(&Executor::parallel_for);
  method<int() const>(&IoError::code);
  method<string() const>(&ValkeyStore::address);
  method<TensorView(Device) const>(&TensorView::on);
  function<Device(int32_t)>(&Device::cuda);
  function<BuildInfo()>(&build_info);
  function<RecordInfo(Path)>(&inspect_record);
  function<RecordInfo(Path)>(&verify_record);
  function<void(span<const TensorView>, span<const TensorView>, Out, Out, Stream)>(&merge_states);

  using Name = std::string_view;
  using Scale = const ops::Scale&;
  using Options = const ops::Options&;
  using Caches = span<const MutableTensorView>;
  using N = int64_t;
  function<void(Device, Stream)>(&ops::synchronize);
  function<void(In, In, Out, Out, In, Name, Scale, Scale, Options)>(&ops::reshape_and_cache);
  function<void(In, In, Out, Out, In, Name, Scale, Scale, Options)>(&ops::reshape_and_cache_flash);
  function<void(In, In, In, Out, Out, Name, Scale, Scale, Options)>(&ops::reconstruct_from_cache);
  function<void(Caches, Caches, In, Options)>(&ops::copy_blocks);
  function<void(Caches, In, Options)>(&ops::copy_blocks);
  function<void(In, Out, In, Options)>(&ops::swap_blocks);
  function<void(In, Out, N, In, Options)>(&ops::swap_blocks);
  function<void(In, In, Out, In, Name, Scale, Options)>(&ops::concat_and_cache_mla);
  function<void(In, In, In, In, Out, Out, MaybeIn, bool, Name, Options)>(&ops::gather_pa_kv_cache);
  function<void(In, In, N, In, In, N, const ops::MlaCache<MutableTensorView>&, N, N, N, N,
                Options)>(&ops::append_paged_kv_cache_for_mla);
  function<void(Out, Out, N, N, In, const ops::MlaCache<TensorView>&, N, N, N, Options)>(
      &ops::load_paged_kv_cache_for_mla);
  function<void(Out, In, In, In, N, In, N, N, N, N, N, Options)>(&ops::set_paged_kv_cache_for_mla);
  function<void(Out, In, In, In, In, In, In, N, In, In, N, N, N, N, N, Options)>(
      &ops::set_paged_kv_cache_v2_for_mla);

  using Plan = const ops::AttentionPlan&;
  using Attention = const ops::AttentionOptions&;
  function<ops::AttentionPlan(In, In, In, N, const ops::PlanOptions&)>(&ops::plan_attention);
  method<N() const>(&ops::AttentionPlan::tokens);
  method<void(In, In, In, const ops::RefillOptions&)>(&ops::AttentionPlan::refill);
  function<void(Plan, In, In, In, Out, Attention, Name, Scale, Scale, Options)>(
      &ops::paged_attention);
  function<N(const Layer&, N)>(&ops::packed_bytes);
  function<void(const Layer&, In, MaybeIn, Out, In, Options)>(&ops::write_packed);
  function<void(Plan, const Layer&, In, In, Out, Attention, Options)>(&ops::packed_attention);
}

/// Never called. Constructors, and calls with all that may be left out left out.
[[gnu::used]] void shortest_calls(Sequence& sequence, Step& step, Out t, Ints sizes, Path path) {
  Cache cache(CacheOptions{});
  const DirectoryStore directory(path);
  const DirectoryStore sized(path, DirectoryOptions{});
  const ValkeyStore valkey(std::string_view{});
  const std::tuple errors{IoError(string()), IoError(string(), 1), BadRecord(string())};
  const std::tuple views{TensorView(), TensorView(nullptr, DType::kBool, sizes),
                         TensorView(nullptr, DType::kBool, sizes, sizes),
                         TensorView(nullptr, DType::kBool, {1}),
                         TensorView(nullptr, DType::kBool, {1}, {1})};
  const std::tuple results{cache.sequence(), cache.step({}), cache.fits({}), sequence.fork()};
  const std::tuple lookups{cache.match({}), cache.prefetch({})};
  sequence.slide(1);
  sequence.read(0, {}, t, t);
  step.write(0, t);
  step.attend(0, t, {}, {}, t);
  step.commit();
  merge_states({}, {}, t, t);
  ops::synchronize(Device::cuda());
  ops::reshape_and_cache(t, t, t, t, t);
  ops::reshape_and_cache_flash(t, t, t, t, t);
  ops::reconstruct_from_cache(t, t, t, t, t);
  ops::copy_blocks(span(&t, 1), span(&t, 1), t);
  ops::copy_blocks(span(&t, 1), t);
  ops::swap_blocks(t, t, t);
  ops::swap_blocks(t, t, 0, t);
  ops::concat_and_cache_mla(t, t, t, t);
  ops::gather_pa_kv_cache(t, t, t, t, t, t);
  ops::append_paged_kv_cache_for_mla(t, t, 0, t, t, 0, {}, 0, 0, 0, 0);
  ops::load_paged_kv_cache_for_mla(t, t, 0, 0, t, {}, 0, 0, 0);
  ops::set_paged_kv_cache_for_mla(t, t, t, t, 0, t, 0, 0, 0, 0, 0);
  ops::set_paged_kv_cache_v2_for_mla(t, t, t, t, t, t, t, 0, t, t, 0, 0, 0, 0, 0);
  ops::AttentionPlan plan = ops::plan_attention(t, t, t, 0);
  plan.refill(t, t, t);
  ops::paged_attention(plan, t, t, t, t);
  ops::write_packed({}, t, {}, t, t);
  ops::packed_attention(plan, {}, t, t, t);
}

TEST(CppInterface, KeepsItsDefaults) {
  EXPECT_TRUE(Rope{} == (Rope{10000, 1, {}, {}, false, false}));
  EXPECT_TRUE(Layer{} == (Layer{0, 0, 0, Format{}, {}, {}, {}, {}, {}, {}, false, {}}));
  EXPECT_TRUE(Device{} == (Device{Device::Kind::kCpu, 0}));
  EXPECT_TRUE(Device::cuda() == (Device{Device::Kind::kCuda, 0}));
  EXPECT_EQ(State{}.dtype, DType::kFloat32);
  const CacheOptions cache;
  EXPECT_EQ(std::tie(cache.page_size, cache.rewind, cache.device, cache.threads),
            std::tuple(32, 0, "cpu", 0));
  EXPECT_TRUE(LookupOptions{}.stores);
  EXPECT_FALSE(StepOptions{}.per_token);
  EXPECT_FALSE(AttendOptions{}.ignore_bidirectional);
  EXPECT_TRUE(ops::PlanOptions{}.causal);
  EXPECT_EQ(Spill{}.size, int64_t{64} << 30);
  EXPECT_EQ(DirectoryOptions{}.size, int64_t{10} << 30);
}

}  // namespace
}  // namespace pagedkv::test
