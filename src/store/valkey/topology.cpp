#include "store/valkey/topology.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>

namespace pagedkv::valkey {
namespace {

constexpr int kSlots = 16384;
// The servers are asked no more often than the first, and as often as the second even if nothing
// fails. A new replica has to be known before its primary is lost.
constexpr auto kShortestInterval = std::chrono::milliseconds(500);
constexpr auto kLongestInterval = std::chrono::seconds(5);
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

/// The text under `name` in an array of names and values.
std::optional<std::string_view> field_of(const redisReply& pairs, std::string_view name) {
  for (size_t i = 0; is_array(pairs, i + 2); i += 2) {
    if (text_of(*pairs.element[i]) == name) return text_of(*pairs.element[i + 1]);
  }
  return std::nullopt;
}

}  // namespace

Topology::Topology(const Url& url, TlsContext* tls) : url_(url), tls_(tls) {
  for (const Address& seed : url_.seeds) nodes_.emplace_back(seed, url_, tls_);
  owners_.assign(kSlots, &nodes_.front());
}

Node& Topology::owner_of(std::string_view key) {
  const int slot = slot_of(key);
  const std::scoped_lock lock(mutex_);
  return *owners_[slot];
}

Node* Topology::follow(std::string_view redirection, const Node& source) {
  const bool moved = redirection.starts_with("MOVED ");
  if (!moved && !redirection.starts_with("ASK ")) return nullptr;
  const std::string_view rest = redirection.substr(redirection.find(' ') + 1);  // "slot host:port"
  const size_t space = rest.find(' ');
  const size_t colon = rest.rfind(':');
  if (space == kNone || colon == kNone || colon < space) return nullptr;
  const std::optional<int> slot = parse_number(rest.substr(0, space), 0, kSlots - 1);
  const std::optional<int> port = parse_number(rest.substr(colon + 1), 1, 65535);
  if (!slot || !port) return nullptr;

  const std::scoped_lock lock(mutex_);
  clustered_ = true;
  Node* node = node_at(rest.substr(space + 1, colon - space - 1), *port, source);
  if (node != nullptr && moved) {
    owners_[*slot] = node;
    stale_ = true;  // Other slots have probably moved too.
  }
  return node;
}

void Topology::refresh_after_failure() {
  {
    const std::scoped_lock lock(mutex_);
    stale_ = true;
    if (!clustered_ && nodes_.size() == 1) return;  // There is nobody else to turn to.
    if (!clustered_) refreshed_at_ = Clock::time_point::min();
  }
  refresh_if_due();
}

std::vector<Node*> Topology::start_refresh() {
  const std::scoped_lock lock(mutex_);
  const auto now = Clock::now();
  if (!stale_ && !clustered_ && nodes_.size() == 1) return {};
  if (now < refreshed_at_ + (stale_ ? kShortestInterval : kLongestInterval)) return {};
  std::vector<Node*> sources;
  sources.reserve(nodes_.size());
  for (Node& node : nodes_) sources.push_back(&node);
  // While all is well the same node is asked. Otherwise the next one is, since a node that is cut
  // off from the others keeps giving its old answer.
  if (auto first = std::ranges::find(sources, informant_); first != sources.end()) {
    std::rotate(sources.begin(), stale_ ? first + 1 : first, sources.end());
  }
  // Nodes that have failed go last, and the latest to fail goes last of all.
  std::multimap<Clock::time_point, Node*> by_failure;
  for (Node* node : sources) by_failure.emplace(node->failed_at(), node);
  sources.clear();
  for (const auto& entry : by_failure) sources.push_back(entry.second);
  stale_ = false;
  refreshed_at_ = now;
  return sources;
}

void Topology::refresh_if_due() {
  const std::vector<Node*> sources = start_refresh();
  if (sources.empty()) return;
  // However many nodes are silent, a call waits for two of them at most. They go last next time.
  const auto deadline = Clock::now() + url_.timeout * 3 / 2;
  Answer best = Answer::kNone;
  Node* informant = nullptr;
  for (Node* source : sources) {
    if (const Answer answer = ask(*source); answer > best) {
      best = answer;
      informant = source;
    }
    if (best >= Answer::kPrimary || Clock::now() > deadline) break;
  }
  const std::scoped_lock lock(mutex_);
  if (best <= Answer::kReplica) stale_ = true;
  if (informant == nullptr) return;
  informant_ = informant;
  if (!clustered_) owners_.assign(kSlots, informant);
}

Topology::Answer Topology::ask(Node& node) {
  Answer answer = Answer::kUnknownRole;
  try {
    std::unique_lock lock(mutex_);
    const bool may_be_replicated = !clustered_ && nodes_.size() > 1;
    lock.unlock();
    if (may_be_replicated) {
      const Command hello{"HELLO", "2"};  // Unlike ROLE, every user may run it.
      node.exchange({&hello, 1}, [&](size_t, const redisReply& reply) {
        if (field_of(reply, "mode") != "standalone") return;
        answer = field_of(reply, "role") == "master" ? Answer::kPrimary : Answer::kReplica;
      });
      if (answer != Answer::kUnknownRole) return answer;
    }
    // A lone server answers with an error, and one that has left its cluster with an empty map.
    const Command slots{"CLUSTER", "SLOTS"};
    node.exchange({&slots, 1}, [&](size_t, const redisReply& reply) {
      if (update_map(reply, node)) answer = Answer::kSlotMap;
    });
    return answer;
  } catch (const IoError&) {
    return Answer::kNone;
  }
}

// Each element is [first slot, last slot, primary, replicas...].
bool Topology::update_map(const redisReply& slots, const Node& source) {
  if (!is_array(slots, 1)) return false;
  const std::scoped_lock lock(mutex_);
  clustered_ = true;
  for (const redisReply* range : std::span(slots.element, slots.elements)) {
    if (!is_array(*range, 3)) continue;
    const redisReply& first = *range->element[0];
    const redisReply& last = *range->element[1];
    if (!is_within(first, 0, kSlots - 1) || !is_within(last, 0, kSlots - 1)) continue;
    if (Node* primary = node_in_map(*range->element[2], source)) {
      for (auto slot = first.integer; slot <= last.integer; ++slot) owners_[slot] = primary;
    }
    // Replicas get no keys, but they can be asked for the map when their primary is gone.
    for (size_t i = 3; i < range->elements; ++i) node_in_map(*range->element[i], source);
  }
  return true;
}

// An entry is [host, port, id, details]. The details hold the node's other names.
Node* Topology::node_in_map(const redisReply& entry, const Node& source) {
  if (!is_array(entry, 2) || !is_within(*entry.element[1], 1, 65535)) return nullptr;
  const auto detail = [&](std::string_view name) {
    return is_array(entry, 4) ? field_of(*entry.element[3], name) : std::nullopt;
  };
  std::string_view host = text_of(*entry.element[0]);
  if (host == "?") host = detail("ip").value_or(host);
  Node* node = node_at(host, static_cast<int>(entry.element[1]->integer), source);
  if (node != nullptr) node->add_name(detail("hostname").value_or(""));
  return node;
}

Node* Topology::node_at(std::string_view host, int port, const Node& source) {
  if (host == "?") return nullptr;
  Address address{std::string(host), port};
  if (host.empty()) address.host = source.address().is_unix() ? "localhost" : source.address().host;
  const auto known = std::ranges::find(nodes_, address, &Node::address);
  if (known != nodes_.end()) return &*known;
  Node& node = nodes_.emplace_back(address, url_, tls_);
  // Nodes announce IP addresses by default, and often share one certificate for the cluster's name.
  // Whoever holds that is trusted already.
  for (const Address& seed : url_.seeds) node.add_name(seed.host);
  return &node;
}

}  // namespace pagedkv::valkey
