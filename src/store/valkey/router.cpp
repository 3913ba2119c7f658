#include "store/valkey/router.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/check.h"

namespace pagedkv::valkey {
namespace {

constexpr int kSlots = 16384;
constexpr int kHops = 5;
constexpr auto kRefreshInterval = std::chrono::milliseconds(500);
constexpr size_t kNone = std::string_view::npos;

/// CRC-16/XMODEM of the key, or of the text in its first braces.
int slot_of(std::string_view key) {
  if (const size_t open = key.find('{'); open != kNone) {
    const size_t close = key.find('}', open);
    if (close != kNone && close > open + 1) key = key.substr(open + 1, close - open - 1);
  }
  uint32_t crc = 0;
  for (const char c : key) {
    crc ^= uint32_t{static_cast<unsigned char>(c)} << 8;
    for (int bit = 0; bit < 8; ++bit) crc = (crc << 1) ^ ((crc & 0x8000) != 0 ? 0x11021 : 0);
  }
  return static_cast<int>(crc % kSlots);
}

bool is_array(const redisReply& reply, size_t least) {
  return reply.type == REDIS_REPLY_ARRAY && reply.elements >= least;
}

bool is_within(const redisReply& reply, int least, int most) {
  return reply.type == REDIS_REPLY_INTEGER && least <= reply.integer && reply.integer <= most;
}

}  // namespace

Router::Router(Url url) : url_(std::move(url)) {
  owners_.assign(kSlots, &nodes_.emplace_back(url_.address, url_));
}

std::vector<Store::Status> Router::run(std::span<const Command> commands,
                                       const Interpret& interpret) {
  if (commands.empty()) return {};
  refresh_map();
  std::vector<RoutedCommand> routed;
  {
    const std::scoped_lock lock(mutex_);
    for (size_t i = 0; i < commands.size(); ++i) {
      routed.push_back({i, owners_[slot_of(commands[i][1])], false});
    }
  }
  Outcomes outcomes(commands.size());
  for (int hop = 0; hop < kHops && !routed.empty(); ++hop) {
    std::vector<RoutedCommand> redirected;
    for (auto first = routed.begin(); first != routed.end();) {
      const Node* node = first->node;
      const auto last = std::stable_partition(
          first, routed.end(), [&](const RoutedCommand& command) { return command.node == node; });
      send_to_node({first, last}, commands, interpret, outcomes, redirected);
      first = last;
    }
    routed = std::move(redirected);
  }
  if (!routed.empty()) {
    outcomes.note_error(
        IoError(concat("Valkey at ", url_.address.text(), ": too many redirections")));
  }
  return std::move(outcomes).finish();
}

void Router::send_to_node(std::span<const RoutedCommand> routed, std::span<const Command> commands,
                          const Interpret& interpret, Outcomes& outcomes,
                          std::vector<RoutedCommand>& redirected) {
  std::vector<Command> pipeline;
  std::vector<const RoutedCommand*> origins;  // Null for ASKING, which holds for one command.
  for (const RoutedCommand& command : routed) {
    if (command.asking) {
      pipeline.push_back({"ASKING"});
      origins.push_back(nullptr);
    }
    pipeline.push_back(commands[command.index]);
    origins.push_back(&command);
  }
  Node& node = *routed.front().node;
  bool demoted = false;
  try {
    node.exchange(pipeline, [&](size_t position, const redisReply& reply) {
      const RoutedCommand* command = origins[position];
      if (command == nullptr) return;
      if (reply.type != REDIS_REPLY_ERROR) {
        outcomes.set(command->index, interpret(command->index, reply));
      } else if (const std::optional<RoutedCommand> next =
                     follow_redirection(text_of(reply), *command)) {
        redirected.push_back(*next);
      } else {
        // A node that has left its cluster sends no redirections, so ask the others for the map.
        if (text_of(reply).starts_with("CLUSTERDOWN")) mark_map_stale();
        demoted |= text_of(reply).starts_with("READONLY");
        outcomes.note_error(IoError(
            concat("Valkey at ", node.address().text(), ": ", text_of(reply).substr(0, 200))));
      }
    });
  } catch (const IoError& error) {
    outcomes.note_error(error);
    mark_map_stale();  // A replica may take the failed node's place.
  }
  // After a failover the same address leads to the new primary, but only for new connections.
  if (demoted) node.disconnect();
}

std::optional<Router::RoutedCommand> Router::follow_redirection(std::string_view error,
                                                                const RoutedCommand& command) {
  const bool moved = error.starts_with("MOVED ");
  if (!moved && !error.starts_with("ASK ")) return std::nullopt;
  error.remove_prefix(error.find(' ') + 1);  // That leaves "slot host:port".
  const size_t space = error.find(' ');
  const size_t colon = error.rfind(':');
  if (space == kNone || colon == kNone || colon < space) return std::nullopt;
  const std::optional<int> slot = parse_number(error.substr(0, space), 0, kSlots - 1);
  const std::optional<int> port = parse_number(error.substr(colon + 1), 1, 65535);
  if (!slot || !port) return std::nullopt;

  const std::scoped_lock lock(mutex_);
  Node* node = node_at(error.substr(space + 1, colon - space - 1), *port, *command.node);
  if (node == nullptr) return std::nullopt;
  if (moved) {
    owners_[*slot] = node;
    map_stale_ = true;  // Other slots have probably moved too.
  }
  return RoutedCommand{command.index, node, !moved};
}

void Router::mark_map_stale() {
  const std::scoped_lock lock(mutex_);
  map_stale_ = true;
}

void Router::refresh_map() {
  std::vector<Node*> sources;
  {
    const std::scoped_lock lock(mutex_);
    const auto now = std::chrono::steady_clock::now();
    if (!map_stale_ || now < next_refresh_) return;
    map_stale_ = false;
    next_refresh_ = now + kRefreshInterval;
    for (Node& node : nodes_) sources.push_back(&node);
  }
  const Command ask{"CLUSTER", "SLOTS"};
  bool answered = false;
  bool updated = false;
  // A lone server answers with an error and keeps all the slots. One that has left its cluster
  // answers with an empty map, so the next is asked.
  for (auto source = sources.begin(); source != sources.end() && !updated; ++source) {
    try {
      (*source)->exchange({&ask, 1}, [&](size_t, const redisReply& reply) {
        updated = update_map(reply, **source);
      });
      answered = true;
    } catch (const IoError&) {
      continue;
    }
  }
  if (!answered) mark_map_stale();
}

// Each element is [first slot, last slot, [host, port, ...], replicas...].
bool Router::update_map(const redisReply& slots, const Node& source) {
  if (!is_array(slots, 1)) return false;
  const std::scoped_lock lock(mutex_);
  for (const redisReply* range : std::span(slots.element, slots.elements)) {
    if (!is_array(*range, 3)) continue;
    const redisReply& first = *range->element[0];
    const redisReply& last = *range->element[1];
    const redisReply& owner = *range->element[2];
    if (!is_within(first, 0, kSlots - 1) || !is_within(last, 0, kSlots - 1) ||
        !is_array(owner, 2) || !is_within(*owner.element[1], 1, 65535)) {
      continue;
    }
    const auto port = static_cast<int>(owner.element[1]->integer);
    Node* node = node_at(text_of(*owner.element[0]), port, source);
    if (node == nullptr) continue;
    for (auto slot = first.integer; slot <= last.integer; ++slot) owners_[slot] = node;
  }
  return true;
}

Node* Router::node_at(std::string_view host, int port, const Node& source) {
  if (host == "?") return nullptr;
  Address address{host.empty() ? source.address().host : std::string(host), port};
  const auto known = std::ranges::find(nodes_, address, &Node::address);
  return known != nodes_.end() ? &*known : &nodes_.emplace_back(std::move(address), url_);
}

}  // namespace pagedkv::valkey
