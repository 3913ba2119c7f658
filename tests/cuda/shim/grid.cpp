#include "grid.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>
#include <memory>
#include <new>

#include "allocations.h"
#include "fault.h"
#include "fiber.h"
#include "sanitizers.h"

namespace pagedkv::emulator {

uint3 threadIdx;
uint3 blockIdx;
dim3 blockDim;
dim3 gridDim;

namespace {

constexpr int kMaxWarps = kMaxThreads / kLanes;
// ThreadSanitizer sees a race between two blocks only if they run on different fibers. Blocks that
// overlap by mistake tend to lie a power of two apart, so the number of contexts is not one.
constexpr unsigned kBlockContexts = 3;

/// Addresses at which ThreadSanitizer is told of a barrier. Rounds alternate between the two.
/// Otherwise a thread that has reached the next round would order its later accesses before those
/// of a thread that has yet to leave this one.
using SyncAddresses = std::array<int64_t, 2>;

/// The fibers and the shared memory of a block. Later blocks use them again.
struct BlockContext {
  std::array<Fiber*, kMaxThreads> fibers{};
  SyncAddresses finished{};
  SyncAddresses barrier{};
  std::array<SyncAddresses, kMaxWarps> warp_barriers{};
  std::byte* shared = nullptr;
};

struct Warp {
  uint32_t alive = 0;
  uint32_t waiting = 0;
  unsigned barriers = 0;
  Operands operands{};
  std::array<uint32_t, kLanes> masks{};
  std::array<void (*)(const Operands&), kLanes> instructions{};
};

struct Barrier {
  unsigned passed = 0;
  int line = 0;
  int votes = 0;
  int result = 0;
  int arrived = 0;
  std::array<bool, kMaxThreads> waiting{};
};

struct Block {
  const std::function<void()>* kernel = nullptr;
  Fiber* host = nullptr;
  BlockContext* context = nullptr;
  unsigned round = 0;  // How many blocks of this grid the context has run.
  size_t shared_bytes = 0;
  bool backwards = false;
  int alive = 0;
  int ready_count = 0;
  std::array<uint16_t, kMaxThreads> ready{};  // A stack, so a woken warp runs next.
  std::array<Warp, kMaxWarps> warps{};
  Barrier barrier;
};

std::array<BlockContext, kBlockContexts> contexts;
Block block;
int64_t launch_address;

void wake(unsigned thread) { block.ready[block.ready_count++] = thread; }

/// The thread to wake in this `turn`. `ready` is a stack, so the first one woken runs last.
unsigned in_order(unsigned turn) { return block.backwards ? turn : blockDim.x - 1 - turn; }

void run_next(Fiber& running) {
  Fiber* next = block.host;
  if (block.ready_count > 0) {
    threadIdx.x = block.ready[--block.ready_count];
    next = block.context->fibers[threadIdx.x];
  }
  if (next != &running) running.switch_to(*next);
}

void suspend() { run_next(*block.context->fibers[threadIdx.x]); }

void open_barrier_if_full() {
  Barrier& barrier = block.barrier;
  if (barrier.arrived == 0 || barrier.arrived < block.alive) return;
  barrier.result = barrier.votes;
  barrier.votes = barrier.arrived = 0;
  ++barrier.passed;
  for (unsigned turn = 0; turn < blockDim.x; ++turn) {
    if (barrier.waiting[in_order(turn)]) wake(in_order(turn));
  }
  barrier.waiting.fill(false);
}

/// Runs the instruction that `lane` waits at, if all its partners are there too.
void execute_if_met(unsigned warp_index, int lane) {
  Warp& warp = block.warps[warp_index];
  const uint32_t members = warp.masks[lane] & warp.alive;
  if ((warp.waiting & members) != members) return;
  Operands operands{};
  for (uint32_t rest = members; rest != 0; rest &= rest - 1) {
    const int other = std::countr_zero(rest);
    if (warp.masks[other] != warp.masks[lane]) return;
    if (warp.instructions[other] != warp.instructions[lane]) {
      thread_fault("the lanes of one mask are at different warp instructions");
    }
    operands[other] = warp.operands[other];
  }
  warp.instructions[lane](operands);
  warp.waiting &= ~members;
  for (int turn = 0; turn < kLanes; ++turn) {
    const int other = block.backwards ? turn : kLanes - 1 - turn;
    if ((members >> other & 1) != 0) wake(warp_index * kLanes + other);
  }
}

/// Nothing waits for a thread that has exited.
void exit_thread() {
  const unsigned warp_index = threadIdx.x / kLanes;
  Warp& warp = block.warps[warp_index];
  warp.alive &= ~(1U << threadIdx.x % kLanes);
  --block.alive;
  for (int lane = 0; lane < kLanes && warp.waiting != 0; ++lane) {
    if ((warp.waiting >> lane & 1) != 0) execute_if_met(warp_index, lane);
  }
  open_barrier_if_full();
}

void thread_main() {
  for (;;) {
    acquire(&launch_address);
    acquire(&block.context->finished[(block.round + 1) % 2]);
    (*block.kernel)();
    release(&block.context->finished[block.round % 2]);
    exit_thread();
    suspend();
  }
}

void run_block() {
  unseen([] { std::memset(block.context->shared, kGarbage, block.shared_bytes); });
  block.alive = static_cast<int>(blockDim.x);
  for (unsigned turn = 0; turn < blockDim.x; ++turn) {
    const unsigned thread = in_order(turn);
    block.warps[thread / kLanes].alive |= 1U << thread % kLanes;
    wake(thread);
  }
  run_next(*block.host);
  if (block.alive > 0) thread_fault("deadlock: threads wait for others that will never come");
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
              const std::function<void()>& kernel) {
  constexpr std::align_val_t kAlignment{1024};
  constexpr size_t kMarginBytes = 4096;
  const std::span used =
      std::span(contexts).first(finds_races() ? std::min(kBlockContexts, blocks) : 1);
  for (BlockContext& context : used) {
    for (Fiber*& fiber : std::span(context.fibers).first(threads)) {
      if (fiber == nullptr) fiber = new Fiber(&thread_main);
    }
    context.shared = static_cast<std::byte*>(operator new(shared_bytes + kMarginBytes, kAlignment));
    fence_off({context.shared + shared_bytes, kMarginBytes});
  }

  Fiber host;
  block.host = &host;
  block.kernel = &kernel;
  block.shared_bytes = shared_bytes;
  gridDim = dim3(blocks);
  blockDim = dim3(threads);
  static unsigned grids = 0;
  const bool last_first = grids++ % 2 == 1;
  release(&launch_address);
  for (unsigned turn = 0; turn < blocks; ++turn) {
    blockIdx.x = last_first ? blocks - 1 - turn : turn;
    block.context = &used[turn % used.size()];
    block.round = turn / used.size();
    block.backwards = (turn + grids / 2) % 2 == 1;
    run_block();
  }
  block.host = nullptr;

  for (BlockContext& context : used) {
    for (int64_t& address : context.finished) acquire(&address);
    if (!lift_fence({context.shared + shared_bytes, kMarginBytes})) {
      fault("a kernel wrote past the end of its shared memory");
    }
    operator delete(context.shared, kAlignment);
  }
}

void thread_fault(const char* what) {
  std::fprintf(stderr, "In thread %u of block %u:\n", threadIdx.x, blockIdx.x);
  fault(what);
}

std::span<std::byte> block_shared_memory() { return {block.context->shared, block.shared_bytes}; }

int block_barrier(int line, bool vote) {
  Barrier& barrier = block.barrier;
  if (barrier.arrived++ == 0) barrier.line = line;
  if (barrier.line != line) thread_fault("the threads of a block are at different barriers");
  barrier.votes += vote ? 1 : 0;
  barrier.waiting[threadIdx.x] = true;
  void* address = &block.context->barrier[barrier.passed % 2];
  release(address);
  open_barrier_if_full();
  suspend();
  acquire(address);
  return barrier.result;
}

void warp_barrier(uint32_t mask) {
  // Lanes can come in different rounds while another part of the warp has barriers of its own.
  const auto share_rounds = [](const Operands& operands) {
    unsigned all = 0;
    for (void* rounds : operands) all |= rounds != nullptr ? *static_cast<unsigned*>(rounds) : 0;
    for (void* rounds : operands) {
      if (rounds != nullptr) *static_cast<unsigned*>(rounds) = all;
    }
    ++block.warps[threadIdx.x / kLanes].barriers;
  };
  SyncAddresses& addresses = block.context->warp_barriers[threadIdx.x / kLanes];
  const unsigned round = block.warps[threadIdx.x / kLanes].barriers % 2;
  unsigned rounds = 1U << round;
  release(&addresses[round]);
  meet(mask, share_rounds, &rounds);
  if ((rounds & 1) != 0) acquire(&addresses[0]);
  if ((rounds & 2) != 0) acquire(&addresses[1]);
}

void meet(uint32_t mask, void (*instruction)(const Operands&), void* operand) {
  const unsigned warp_index = threadIdx.x / kLanes;
  const int lane = static_cast<int>(threadIdx.x % kLanes);
  if ((mask >> lane & 1) == 0) thread_fault("a lane is missing from its own mask");
  Warp& warp = block.warps[warp_index];
  warp.operands[lane] = operand;
  warp.masks[lane] = mask;
  warp.instructions[lane] = instruction;
  warp.waiting |= 1U << lane;
  execute_if_met(warp_index, lane);
  suspend();
}

}  // namespace pagedkv::emulator
