// A serving loop with continuous batching. It admits a request when `fits` says that there is room,
// mixes chunks of prompts with decoding, and reuses a shared system prompt.
//
// It serves the same requests three times, and checks that the answers agree: in a large cache; in
// one so small that requests are preempted to files and loaded back; and after a restart, when the
// prompts are prefetched from a slow store while other requests go on decoding.
#include <pagedkv/pagedkv.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <list>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

using pagedkv::Append;
using pagedkv::Token;
using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

constexpr int64_t kDim = 32;
constexpr int64_t kPageSize = 16;
constexpr int64_t kPageBytes = 2 * kPageSize * kDim * sizeof(float);
constexpr int64_t kStepTokens = 48;  // Bounds how long a prefill can hold up decoding.
constexpr int64_t kLookahead = 4;    // Requests to prefetch. More might be evicted before use.

/// Stands in for a model of one layer. Returns the next token for each sequence of the batch.
std::vector<Token> forward(pagedkv::Cache& cache, std::span<const Append> batch) {
  std::vector<float> x;
  for (const Append& append : batch) {
    for (const Token token : append.tokens) {
      for (int64_t i = 1; i <= kDim; ++i) x.push_back(std::sin(static_cast<float>(token * i * i)));
    }
  }
  std::vector<float> out(x.size());
  const auto view = [](std::vector<float>& rows) {
    return pagedkv::MutableTensorView(rows.data(), pagedkv::DType::kFloat32,
                                      {std::ssize(rows) / kDim, 1, kDim});
  };
  pagedkv::Step step = cache.step(batch);
  step.attend(0, view(x), view(x), view(x), view(out));
  step.commit();

  std::vector<Token> next;
  auto end = out.begin();
  for (const Append& append : batch) {
    end += std::ssize(append.tokens) * kDim;
    next.push_back(end - std::min_element(end - kDim, end));
  }
  return next;
}

/// Stands in for a store on another machine.
class RemoteStore final : public pagedkv::Store {
 public:
  RemoteStore(const std::filesystem::path& folder, Milliseconds latency)
      : store_(folder), latency_(latency) {}

  std::vector<Status> contains(std::span<const std::string> keys) override {
    return remote().contains(keys);
  }
  std::vector<Status> get(std::span<const std::string> keys, const Buffers& buffers) override {
    return remote().get(keys, buffers);
  }
  std::vector<Status> put(std::span<const std::string> keys,
                          std::span<const Bytes> values) override {
    return remote().put(keys, values);
  }

  [[nodiscard]] int calls_on_serving_thread() const { return calls_on_serving_thread_; }

 private:
  Store& remote() {
    if (std::this_thread::get_id() == serving_thread_) ++calls_on_serving_thread_;
    std::this_thread::sleep_for(latency_);
    return store_;
  }

  pagedkv::DirectoryStore store_;
  Milliseconds latency_;
  std::thread::id serving_thread_ = std::this_thread::get_id();
  std::atomic<int> calls_on_serving_thread_ = 0;
};

struct Request {
  int id = 0;
  std::vector<Token> tokens;  // The prompt, and then what has been generated.
  int64_t to_generate = 0;
  std::optional<pagedkv::Sequence> sequence{};
  std::optional<pagedkv::Prefetch> prefetch{};
  bool preempted = false;
};

class Server {
 public:
  Server(int64_t pages, std::filesystem::path folder,
         std::vector<std::shared_ptr<pagedkv::Store>> stores)
      : cache_({.layers = {{.query_heads = 1,
                            .kv_heads = 1,
                            .head_dim = kDim,
                            .format = pagedkv::Format::kFloat32,
                            .rope = pagedkv::Rope{}}},
                .memory = pages * kPageBytes,
                .page_size = kPageSize,
                .model_id = "example",
                .stores = std::move(stores)}),
        folder_(std::move(folder)) {}

  /// Returns the tokens of each request, by its id.
  std::map<int, std::vector<Token>> serve(std::list<Request> requests) {
    waiting_ = std::move(requests);
    while (!waiting_.empty() || !running_.empty()) {
      prefetch_next();
      // With nothing running, waiting for the store delays no other request.
      if (running_.empty()) waiting_.front().prefetch.value().wait();
      const Clock::time_point start = Clock::now();
      while (admit_next()) {
      }
      while (!running_.empty() && !cache_.fits(plan(kStepTokens))) preempt_newest();
      if (running_.empty()) throw pagedkv::OutOfPages("a request is larger than the cache");
      step();
      longest_step_ = std::max(longest_step_, Clock::now() - start);
    }
    if (const auto error = cache_.last_store_error()) std::cerr << *error << '\n';
    const pagedkv::Stats stats = cache_.stats();
    std::cout << stats.hit_tokens << " of " << stats.lookup_tokens << " prompt tokens reused, "
              << preemptions_ << " preemptions, longest step "
              << std::chrono::ceil<Milliseconds>(longest_step_).count() << " ms\n";
    return answers_;
  }

 private:
  static std::span<const Token> pending(const Request& request) {
    return std::span(request.tokens).subspan(request.sequence.value().length());
  }

  [[nodiscard]] std::filesystem::path record(const Request& request) const {
    return folder_ / (std::to_string(request.id) + ".safetensors");
  }

  /// The next batch, of up to `budget` tokens. Older requests come first, so each one that is
  /// decoding gets its token, and a new prompt gets the rest of the budget.
  std::vector<Append> plan(int64_t budget) {
    std::vector<Append> batch;
    for (Request& request : running_) {
      const int64_t count = std::min(budget, std::ssize(pending(request)));
      if (count == 0) break;
      batch.push_back(
          {.sequence = &request.sequence.value(), .tokens = pending(request).first(count)});
      budget -= count;
    }
    return batch;
  }

  void prefetch_next() {
    int64_t count = 0;
    for (Request& request : waiting_) {
      if (++count > kLookahead) return;
      if (!request.prefetch) request.prefetch = cache_.prefetch(request.tokens);
    }
  }

  /// Admits the next request if its prefetch is done, this step has tokens to spare, and the cache
  /// has room for the rest of its prompt.
  bool admit_next() {
    if (waiting_.empty()) return false;
    Request& request = waiting_.front();
    if (!request.prefetch || !request.prefetch->done()) return false;
    std::vector<Append> batch = plan(kStepTokens);
    int64_t planned = 0;
    for (const Append& append : batch) planned += std::ssize(append.tokens);
    if (planned == kStepTokens) return false;

    // Ask about an empty sequence first. Opening the real one would hold pages, count as a look-up
    // or read a file, all for a request that may be refused.
    pagedkv::Sequence stand_in = cache_.sequence();
    const int64_t hit = request.preempted ? 0 : cache_.match(request.tokens);
    batch.push_back({.sequence = &stand_in, .count = std::ssize(request.tokens) - hit});
    if (!cache_.fits(batch)) return false;

    request.sequence = request.preempted ? cache_.load(record(request))
                                         : cache_.sequence(request.tokens, {.stores = false});
    running_.splice(running_.end(), waiting_, waiting_.begin());
    return true;
  }

  void step() {
    auto request = running_.begin();
    for (const Token token : forward(cache_, plan(kStepTokens))) {
      if (pending(*request).empty()) {  // Otherwise it is in the middle of its prompt.
        request->tokens.push_back(token);
        --request->to_generate;
      }
      if (request->to_generate > 0) {
        ++request;
      } else {
        answers_[request->id] = request->tokens;
        request = running_.erase(request);  // This closes the sequence. Its pages stay cached.
      }
    }
  }

  void preempt_newest() {
    Request& request = running_.back();
    request.sequence.value().save(record(request));
    request.sequence.reset();
    request.preempted = true;
    ++preemptions_;
    waiting_.splice(waiting_.begin(), running_, std::prev(running_.end()));
  }

  pagedkv::Cache cache_;
  std::filesystem::path folder_;
  std::list<Request> waiting_;
  std::list<Request> running_;
  std::map<int, std::vector<Token>> answers_;
  Clock::duration longest_step_{};
  int64_t preemptions_ = 0;
};

/// Each request has the same system prompt of 100 tokens, followed by a question of its own.
std::list<Request> make_requests() {
  std::list<Request> requests;
  for (int id = 0; id < 12; ++id) {
    std::vector<Token> prompt(120 + 7 * id);
    std::iota(prompt.begin(), prompt.begin() + 100, 100);
    std::iota(prompt.begin() + 100, prompt.end(), 1000 + 100 * id);
    requests.push_back({.id = id, .tokens = prompt, .to_generate = 80});
  }
  return requests;
}

}  // namespace

int main() try {
  std::string folder = std::filesystem::temp_directory_path() / "pagedkv-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) throw pagedkv::IoError("cannot make " + folder);
  const auto near = std::make_shared<RemoteStore>(folder + "/store", Milliseconds(0));
  const auto far = std::make_shared<RemoteStore>(folder + "/store", Milliseconds(100));
  std::cout << "with room: ";
  const auto with_room = Server(1000, folder, {near}).serve(make_requests());
  std::cout << "crowded:   ";
  const auto crowded = Server(32, folder, {}).serve(make_requests());
  std::cout << "restarted: ";
  const auto restarted = Server(1000, folder, {far}).serve(make_requests());
  std::filesystem::remove_all(folder);
  const bool agree = crowded == with_room && restarted == with_room;
  std::cout << far->calls_on_serving_thread() << " calls to the slow store on the serving thread\n"
            << (agree ? "the answers agree\n" : "the answers differ\n");
  return agree ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
