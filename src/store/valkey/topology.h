#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <mutex>
#include <string_view>
#include <vector>

#include "store/valkey/node.h"

namespace pagedkv::valkey {

/// Which server has which keys. In a cluster that is the slot map. Otherwise the one of the URL's
/// hosts that is the primary has all the slots, or a replica while there is none.
/// Threads: any calls may overlap.
class Topology {
 public:
  /// `url` and `tls`, which may be null, must outlive it.
  Topology(const Url& url, TlsContext* tls);

  Node& owner_of(std::string_view key);

  /// The node that a MOVED or ASK reply from `source` names, or null if it names none. MOVED also
  /// updates the slot map.
  Node* follow(std::string_view redirection, const Node& source);

  /// Asks the servers, if what is known is stale or old and they were not just asked.
  void refresh_if_due();
  /// A node has failed or turned a command away, so another may have its keys. A cluster is asked
  /// unless it just was. A primary and its replicas are always asked.
  void refresh_after_failure();

 private:
  using Clock = std::chrono::steady_clock;
  /// What one server had to tell. From the least useful to the most.
  enum class Answer : uint8_t { kNone, kReplica, kUnknownRole, kPrimary, kSlotMap };

  /// The nodes to ask, in order. Empty if no refresh is due.
  std::vector<Node*> start_refresh();
  Answer ask(Node& node);
  /// Updates the slot map from a reply to CLUSTER SLOTS. Returns false if that is no map, or empty.
  bool update_map(const redisReply& slots, const Node& source);

  // These need the mutex held.
  /// Finds or adds the node that an entry of the slot map describes. Null if it is malformed.
  Node* node_in_map(const redisReply& entry, const Node& source);
  /// Finds or adds a node. An empty host means that of `source`. Returns null for the host "?",
  /// which is how a server says that the node has no host name.
  Node* node_at(std::string_view host, int port, const Node& source);

  const Url& url_;
  TlsContext* const tls_;
  std::mutex mutex_;
  std::deque<Node> nodes_;     // The URL's come first. None is removed, so pointers stay valid.
  std::vector<Node*> owners_;  // By slot.
  Node* informant_ = nullptr;  // Whose answer `owners_` rests on.
  bool clustered_ = false;
  bool stale_ = true;
  Clock::time_point refreshed_at_ = Clock::time_point::min();
};

}  // namespace pagedkv::valkey
