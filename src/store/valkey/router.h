#pragma once

#include <chrono>
#include <deque>
#include <mutex>
#include <string_view>
#include <vector>

#include "store/outcomes.h"
#include "store/valkey/node.h"

namespace pagedkv::valkey {

/// Takes each command to the server that has its key. A lone server is a cluster of one.
/// Threads: any calls may overlap.
class Router {
 public:
  using Interpret = std::function<Store::Status(size_t index, const redisReply& reply)>;

  explicit Router(Url url);

  /// Runs commands whose second word is their one key. `interpret` gets each reply that is not an
  /// error, on this thread. Errors: IoError if every command fails.
  std::vector<Store::Status> run(std::span<const Command> commands, const Interpret& interpret);

 private:
  /// A command, by its index, and the node that it goes to next.
  struct RoutedCommand {
    size_t index;
    Node* node;
    bool asking;  // An ASK reply redirected it: its slot is migrating and the key has moved.
  };

  /// Sends commands that all go to one node. Those that it redirects are added to `redirected`.
  void send_to_node(std::span<const RoutedCommand> routed, std::span<const Command> commands,
                    const Interpret& interpret, Outcomes& outcomes,
                    std::vector<RoutedCommand>& redirected);
  /// Where `command` goes next if `error` is a MOVED or ASK reply. MOVED also updates the slot map.
  std::optional<RoutedCommand> follow_redirection(std::string_view error,
                                                  const RoutedCommand& command);

  /// Asks for the owners of all slots, if the slot map is stale and was not just asked for.
  void refresh_map();
  /// Updates the slot map from a reply to CLUSTER SLOTS. Returns false if that is no map, or empty.
  bool update_map(const redisReply& slots, const Node& source);
  void mark_map_stale();
  /// Finds or adds a node, with the mutex held. An empty host means that of `source`. Returns null
  /// for the host "?", which is how a server says that it does not know the name.
  Node* node_at(std::string_view host, int port, const Node& source);

  const Url url_;
  std::mutex mutex_;
  std::deque<Node> nodes_;     // The first is the URL's. None is removed, so pointers stay valid.
  std::vector<Node*> owners_;  // By slot.
  bool map_stale_ = true;
  std::chrono::steady_clock::time_point next_refresh_;
};

}  // namespace pagedkv::valkey
