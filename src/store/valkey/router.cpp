#include "store/valkey/router.h"

#include <algorithm>
#include <cerrno>
#include <initializer_list>
#include <utility>

#include "base/check.h"

namespace pagedkv::valkey {
namespace {

constexpr int kHops = 5;

bool starts_with_any(std::string_view text, std::initializer_list<std::string_view> starts) {
  return std::ranges::any_of(starts, [&](auto start) { return text.starts_with(start); });
}

}  // namespace

std::vector<Store::Status> Router::run(std::span<const Command> commands,
                                       const Interpret& interpret) {
  if (commands.empty()) return {};
  topology_.refresh_if_due();
  std::vector<RoutedCommand> routed;
  routed.reserve(commands.size());
  for (size_t i = 0; i < commands.size(); ++i) {
    routed.push_back({i, &topology_.owner_of(commands[i][1]), false});
  }
  Call call{commands, interpret, Outcomes(commands.size()), {}, {}};
  for (int hop = 0; hop < kHops && !routed.empty(); ++hop) {
    for (auto first = routed.begin(); first != routed.end();) {
      const Node* node = first->node;
      const auto last = std::stable_partition(
          first, routed.end(), [&](const RoutedCommand& command) { return command.node == node; });
      send_to_node({first, last}, call);
      first = last;
    }
    reroute_stranded(call);
    routed = std::exchange(call.redirected, {});
  }
  if (!routed.empty()) call.outcomes.note_error(routed[0].node->error("too many redirections"));
  return std::move(call.outcomes).finish();
}

void Router::send_to_node(std::span<const RoutedCommand> routed, Call& call) {
  std::vector<Command> pipeline;
  std::vector<const RoutedCommand*> origins;  // Null for ASKING, which holds for one command.
  for (const RoutedCommand& command : routed) {
    if (command.asking) {
      pipeline.push_back({"ASKING"});
      origins.push_back(nullptr);
    }
    pipeline.push_back(call.commands[command.index]);
    origins.push_back(&command);
  }
  Node& node = *routed.front().node;
  size_t answered = 0;
  bool demoted = false;
  try {
    node.exchange(pipeline, [&](size_t position, const redisReply& reply) {
      if (origins[position] == nullptr) return;
      ++answered;
      demoted |= reply.type == REDIS_REPLY_ERROR && text_of(reply).starts_with("READONLY");
      take_reply(*origins[position], reply, call);
    });
  } catch (const IoError& error) {
    const auto unanswered = routed.subspan(answered);
    if (error.code() == EMSGSIZE && routed.size() > 1) {
      // One at a time, a value that is too large takes no other command down with it.
      for (const RoutedCommand& command : unanswered) send_to_node({&command, 1}, call);
    } else {
      call.outcomes.note_error(error);
      if (error.code() == EMSGSIZE) return;
      call.stranded.insert(call.stranded.end(), unanswered.begin(), unanswered.end());
    }
  }
  // After a failover the same address may lead to the new primary, but only for new connections.
  if (demoted) node.disconnect();
}

void Router::take_reply(const RoutedCommand& command, const redisReply& reply, Call& call) {
  const Node& node = *command.node;
  if (reply.type != REDIS_REPLY_ERROR) {
    if (const auto status = call.interpret(command.index, reply)) {
      call.outcomes.set(command.index, *status);
    } else {
      call.outcomes.note_error(node.error(
          concat("its answer to ", call.commands[command.index][0], " is of the wrong type"),
          EPROTO));
    }
    return;
  }
  const std::string_view text = text_of(reply);
  if (Node* next = topology_.follow(text, node)) {
    call.redirected.push_back({command.index, next, text.starts_with("ASK")});
    return;
  }
  const bool forbidden = starts_with_any(text, {"NOPERM", "ERR unknown command"});
  call.outcomes.note_error(node.error(text.substr(0, 200), forbidden ? EPERM : 0));
  // A node that has left its cluster says CLUSTERDOWN. This MOVED names no host, but the map may.
  if (starts_with_any(text, {"CLUSTERDOWN", "LOADING", "MASTERDOWN", "MOVED", "READONLY"})) {
    call.stranded.push_back(command);
  }
}

void Router::reroute_stranded(Call& call) {
  if (call.stranded.empty()) return;
  topology_.refresh_after_failure();
  for (const RoutedCommand& command : std::exchange(call.stranded, {})) {
    Node& owner = topology_.owner_of(call.commands[command.index][1]);
    if (&owner != command.node && !command.asking) {
      call.redirected.push_back({command.index, &owner, false});
    }
  }
}

}  // namespace pagedkv::valkey
