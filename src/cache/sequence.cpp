#include "pagedkv/sequence.h"

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "base/views.h"
#include "cache/impl.h"

namespace pagedkv {
namespace {

using detail::CacheImpl;
using detail::SequenceImpl;

/// An open sequence, under its cache's lock.
class LockedSequence {
 public:
  LockedSequence(std::string_view call, const std::shared_ptr<SequenceImpl>& impl) : call_(call) {
    if (impl != nullptr) lock_ = impl->cache->lock(call);
    if (impl == nullptr || !impl->pages) fail(call, ": the sequence is closed");
    cache = impl->cache.get();
    pages = &*impl->pages;
  }

  void check_changeable() const {
    require(pages->pending == nullptr, call_,
            ": the sequence is in an open step; commit or abort it first");
  }

  void check_position(std::string_view name, int64_t position) const {
    require(position >= 0 && position <= pages->length, call_, ": ", name, " is ", position,
            "; it must be from 0 to the sequence's length, ", pages->length);
  }

  void check_range(Range range) const {
    check_position("a range's start", range.start);
    check_position("a range's stop", range.stop);
    require(range.start <= range.stop, call_, ": the range [", range.start, ", ", range.stop,
            ") ends before it starts");
  }

  void check_rewind(std::string_view name, int64_t position) const {
    check_position(name, position);
    const int64_t point = rewind_point(cache->model, *pages, position);
    if (point == position) return;
    if (whole_length(pages->bidirectional, position) != position) {
      const Range range = ranges_after(pages->bidirectional, position).front();
      fail<CannotRewind>(call_, ": ", name, " is ", position, ", inside the bidirectional range [",
                         range.start, ", ", range.stop, "); the nearest rewind_point is ", point);
    }
    fail<CannotRewind>(call_, ": ", name, " is ", position,
                       ", but the keys or the state needed there are gone; the nearest rewind_point"
                       " is ",
                       point, ". Raise the cache's rewind, or hold a fork");
  }

  void check_can_hide() const {
    check_changeable();
    require(!cache->is_external(), call_,
            R"(: not available on device "external": a page table cannot hide tokens)");
  }

  CacheImpl* cache = nullptr;
  SequencePages* pages = nullptr;

 private:
  std::string_view call_;
  std::unique_lock<std::mutex> lock_;
};

/// Pins the pages of a range, so that they can be read outside the lock, and returns their spans.
std::vector<Span> pin_range(const std::shared_ptr<SequenceImpl>& impl, int64_t layer, Range range,
                            std::optional<PinnedPages>& pinned) {
  const LockedSequence sequence("read", impl);
  CacheImpl& cache = *sequence.cache;
  const GroupTable& table = sequence.pages->tables[cache.layer("read", layer).group];
  sequence.check_range(range);
  require(table.held.contains(range), "read: positions [", range.start, ", ", range.stop,
          ") of layer ", layer,
          " are gone, at least in part: a window, chunk, slide or keep let them go");
  const int64_t page_size = cache.model.page_size;
  auto& entries = pinned.emplace(cache.manager.new_pins()).table.entries;
  std::vector<Span> spans;
  for (int64_t at = range.start; at < range.stop; at += spans.back().count) {
    entries.push_back({at / page_size, PageRef(table.find(at / page_size))});
    spans.push_back(table.first_span({at, range.stop}, page_size));
  }
  return spans;
}

}  // namespace

detail::SequenceImpl::~SequenceImpl() {
  if (!pages) return;
  if (cache->inherited()) {
    leak(pages);
    return;
  }
  const std::scoped_lock lock(cache->mutex);
  close();
}

void detail::SequenceImpl::close() {
  if (cache->stores) cache->stores->closing(*pages);
  cache->manager.close(*pages);
  pages.reset();
}

Sequence::Sequence(Sequence&&) noexcept = default;
Sequence& Sequence::operator=(Sequence&&) noexcept = default;
Sequence::~Sequence() = default;

int64_t Sequence::length() const { return LockedSequence("length", impl_).pages->length; }

std::vector<Token> Sequence::tokens() const {
  return LockedSequence("tokens", impl_).pages->cursor.tokens();
}

Sequence Sequence::fork(std::optional<int64_t> at) const {
  const LockedSequence parent("fork", impl_);
  if (at) parent.check_rewind("at", *at);
  auto child = std::make_shared<SequenceImpl>(impl_->cache);
  child->pages.emplace(
      parent.cache->manager.fork(*parent.pages, at.value_or(parent.pages->length)));
  return Sequence(std::move(child));
}

void Sequence::truncate(int64_t length) {
  const LockedSequence sequence("truncate", impl_);
  sequence.check_changeable();
  sequence.check_rewind("length", length);
  sequence.cache->manager.truncate(*sequence.pages, length);
}

int64_t Sequence::rewind_point(int64_t at) const {
  const LockedSequence sequence("rewind_point", impl_);
  sequence.check_position("at", at);
  return pagedkv::rewind_point(sequence.cache->model, *sequence.pages, at);
}

void Sequence::slide(int64_t window, int64_t sinks) {
  const LockedSequence sequence("slide", impl_);
  sequence.check_can_hide();
  require(window >= 1 && window < kEndless, "slide: window is ", window,
          "; it must be at least 1, and below 2^61");
  require(sinks >= 0 && sinks < window, "slide: sinks is ", sinks,
          "; it must be from 0 to window - 1 = ", window - 1, ", since the window counts them");
  const Visibility& visibility = sequence.pages->visibility;
  require(visibility.recent == kEndless ||
              (sinks <= visibility.sinks && window - sinks <= visibility.recent),
          "slide: a second slide may only narrow, but window ", window, " with ", sinks,
          " sinks would show keys that window ", visibility.sinks + visibility.recent, " with ",
          visibility.sinks, " sinks hides");
  sequence.cache->manager.slide(*sequence.pages, sinks, window - sinks);
}

void Sequence::keep(std::span<const Range> ranges) {
  const LockedSequence sequence("keep", impl_);
  sequence.check_can_hide();
  require(sequence.cache->model.states.empty(),
          "keep: the cache has recurrent state, which cannot forget tokens; truncate instead");
  for (const Range range : ranges) sequence.check_range(range);
  sequence.cache->manager.keep(*sequence.pages, RangeSet::from(ranges));
}

void Sequence::read(int64_t layer, Range range, const MutableTensorView& keys,
                    const MutableTensorView& values, Stream stream) const {
  require(impl_ != nullptr, "read: the sequence is closed");
  ReleaseUnderLock<PinnedPages> pinned(impl_->cache->mutex);
  const std::vector<Span> spans = pin_range(impl_, layer, range, pinned);
  Backend& storage = impl_->cache->storage("read");
  const LayerSpec& spec = impl_->cache->model.layers[layer];
  const auto check = [&](Argument argument, const TensorView& out, int64_t dim) {
    check_shape(argument, out, {range.stop - range.start, spec.kv_heads, dim},
                "[tokens, kv_heads, dim]");
    check_attention_dtype(argument, out);
    check_writable(argument, out);
  };
  check({"read", "keys"}, keys, spec.keys.dim);
  check({"read", "values"}, values, spec.values.dim);
  require(!may_overlap(keys, values), "read: keys and values overlap; pass separate tensors");
  if (keys.device != Device{}) check_device({"read", "keys"}, keys, impl_->cache->device);
  check_device({"read", "values"}, values, keys.device);
  impl_->cache->check_stream("read", stream);
  storage.read(layer, spans, keys, values, stream);
}

void Sequence::close() {
  if (impl_ == nullptr || impl_->cache->inherited()) return;
  const auto lock = impl_->cache->lock("close");
  if (!impl_->pages) return;
  require(impl_->pages->pending == nullptr,
          "close: the sequence is in an open step; commit or abort it first");
  impl_->close();
}

bool Sequence::is_open() const {
  if (impl_ == nullptr || impl_->cache->inherited()) return false;
  const auto lock = impl_->cache->lock("is_open");
  return impl_->pages.has_value();
}

}  // namespace pagedkv
