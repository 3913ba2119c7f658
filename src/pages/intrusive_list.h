// A doubly linked list whose links lie in its items, so that giving a page back never allocates.
#pragma once

namespace pagedkv {

template <class Item>
class IntrusiveList;

/// The base class of an item. An item is on at most one list at a time.
template <class Item>
class ListLinks {
  friend class IntrusiveList<Item>;
  friend class InvariantChecker;

  Item* previous_ = nullptr;
  Item* next_ = nullptr;
};

template <class Item>
class IntrusiveList {
 public:
  [[nodiscard]] Item* front() const { return front_; }

  void push_front(Item* item) { insert(item, nullptr, front_); }
  void push_back(Item* item) { insert(item, back_, nullptr); }

  void remove(Item* item) {
    (item->previous_ != nullptr ? item->previous_->next_ : front_) = item->next_;
    (item->next_ != nullptr ? item->next_->previous_ : back_) = item->previous_;
  }

 private:
  friend class InvariantChecker;

  void insert(Item* item, Item* previous, Item* next) {
    item->previous_ = previous;
    item->next_ = next;
    (previous != nullptr ? previous->next_ : front_) = item;
    (next != nullptr ? next->previous_ : back_) = item;
  }

  Item* front_ = nullptr;
  Item* back_ = nullptr;
};

}  // namespace pagedkv
