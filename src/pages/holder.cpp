#include "pages/holder.h"

#include <utility>

namespace pagedkv {

HolderLink::HolderLink(HolderLink&& other) noexcept {
  link_after(other);
  other.unlink();
}

HolderLink::~HolderLink() { unlink(); }

void HolderLink::link_after(HolderLink& other) noexcept {
  previous_ = &other;
  next_ = std::exchange(other.next_, this);
  next_->previous_ = this;
}

void HolderLink::unlink() noexcept {
  previous_->next_ = next_;
  next_->previous_ = previous_;
  previous_ = next_ = this;
}

}  // namespace pagedkv
