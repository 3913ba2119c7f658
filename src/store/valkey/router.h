#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "store/outcomes.h"
#include "store/valkey/topology.h"

namespace pagedkv::valkey {

/// Takes each command to the server that has its key, and on to another if that one redirects it
/// or has been replaced. Threads: any calls may overlap.
class Router {
 public:
  /// Returns nothing for a reply that makes no sense for the command.
  using Interpret =
      std::function<std::optional<Store::Status>(size_t index, const redisReply& reply)>;

  /// `url` and `tls`, which may be null, must outlive it.
  Router(const Url& url, TlsContext* tls) : topology_(url, tls) {}

  /// Runs commands whose second word is their one key. `interpret` gets each reply that is not an
  /// error, on this thread. Errors: IoError if every command fails, with EPERM if the user may not
  /// run it or the server lacks it.
  std::vector<Store::Status> run(std::span<const Command> commands, const Interpret& interpret);

 private:
  /// A command, by its index, and its node.
  struct RoutedCommand {
    size_t index;
    Node* node;
    bool asking;  // An ASK reply redirected it: its slot is migrating and the key has moved.
  };

  /// One call to `run`.
  struct Call {
    std::span<const Command> commands;
    const Interpret& interpret;
    Outcomes outcomes;
    std::vector<RoutedCommand> redirected;  // With the node that each goes to next.
    std::vector<RoutedCommand> stranded;    // With the node that failed, or is not the right one.
  };

  /// Sends commands that all go to one node.
  void send_to_node(std::span<const RoutedCommand> routed, Call& call);
  void take_reply(const RoutedCommand& command, const redisReply& reply, Call& call);
  /// Redirects the stranded commands whose keys turn out to have another owner by now.
  void reroute_stranded(Call& call);

  Topology topology_;
};

}  // namespace pagedkv::valkey
