#include "kernel/scheduler.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <utility>

#include "kernel/address_spaces.h"
#include "kernel/fiber.h"

namespace gpu_sim {
namespace {

// Not a multiple of the page size, or the tops of all the stacks would share a few cache sets.
constexpr size_t kStackBytes = (64 << 10) + 192;

enum class State { kReady, kAtWarpMeeting, kAtBarrier, kExited };

struct Lane {
  Thread thread;
  Fiber fiber;
  State state;
  // What it waits with.
  uint32_t meeting;
  uint32_t mask;
  uint64_t value;
};

Extent position_in(Extent size, uint64_t index) {
  return {uint32_t(index % size.x), uint32_t(index / size.x % size.y), uint32_t(index / size.x / size.y)};
}

// Each warp runs as far as it can before the next starts, and so does each lane. That is the schedule most
// likely to expose a missing barrier, given that every other block runs its threads in reverse.
class Scheduler {
 public:
  explicit Scheduler(Launch& launch) : launch_(launch), lanes_(launch.block.volume()) {
    for (auto& parameter : launch.parameters) parameters_.push_back(parameter.data());
  }

  void run_block(uint64_t index, uint64_t turn);
  Cost cost() const { return cost_; }

  void run_current_thread() {
    launch_.kernel->body(current_->thread, parameters_.data());
    suspend(State::kExited, 0, 0, 0);
  }

  const WarpExchange& meet_warp(uint32_t opcode, uint32_t mask, uint64_t value) {
    if ((mask >> current_->thread.lane & 1) == 0) fault("a lane is missing from its own mask", mask);
    suspend(State::kAtWarpMeeting, opcode, mask, value);
    return exchange_;
  }

  uint32_t meet_block(uint32_t barrier, bool vote) {
    suspend(State::kAtBarrier, barrier, 0, vote);
    return votes_;
  }

  // Keeps a store from the middle of the block's work: the first and last tend to be headers and statuses.
  void note_store(std::byte* bytes) {
    if (std::has_single_bit(++stores_)) victim_ = std::exchange(next_victim_, bytes);
  }

  void describe_fault(const char* what, uint64_t detail) const {
    std::fprintf(stderr, "gpu_sim: %s (%#lx) in %.*s, block %u, thread %td\n", what, detail,
                 int(launch_.kernel->name.size()), launch_.kernel->name.data(),
                 current_->thread.block_index.x, current_ - lanes_.data());
  }

 private:
  void suspend(State state, uint32_t meeting, uint32_t mask, uint64_t value) {
    Lane& lane = *current_;
    lane.state = state;
    lane.meeting = meeting;
    lane.mask = mask;
    lane.value = value;
    // Going straight to the next lane halves the switches, and keeps returns predictable.
    gpu_sim_switch_fiber(&lane.fiber, next_fiber());
  }

  Fiber next_fiber() {
    if (ready_ == 0) return own_fiber_;
    const int next = reversed_ ? std::bit_width(ready_) - 1 : std::countr_zero(ready_);
    ready_ &= ~(1u << next);
    current_ = &warp_[next];
    return current_->fiber;
  }

  void start_threads(uint64_t block_index);
  void run_warp(size_t index);
  void count_instructions();
  void release_warp_meetings();
  bool release_barrier();

  Launch& launch_;
  std::vector<Lane> lanes_;
  std::vector<std::byte*> parameters_;
  std::vector<std::byte> shared_;
  Cost cost_;
  bool reversed_ = false;
  Fiber own_fiber_ = nullptr;
  std::span<Lane> warp_;
  uint32_t ready_ = 0;  // The lanes of warp_ that can run.
  Lane* current_ = nullptr;
  WarpExchange exchange_{};
  uint32_t votes_ = 0;
  uint64_t stores_ = 0;
  std::byte* victim_ = nullptr;
  std::byte* next_victim_ = nullptr;
};

// A fiber starts with no arguments, so it finds its scheduler here.
Scheduler* running = nullptr;

void Scheduler::start_threads(uint64_t block_index) {
  // Kept for the life of the process, since touching fresh pages would outweigh a small launch.
  static auto* const stacks = new std::byte[kMostThreads * kStackBytes];
  static auto* const locals = new std::byte[kMostThreads * kLocalBytes];
  Thread thread{};
  thread.device_window = device_window(launch_.device);
  thread.shared = shared_.data();
  thread.shared_bytes = shared_.size();
  thread.constants = launch_.kernel->constants;
  thread.watch_stores = launch_.corrupt;
  thread.block_size = launch_.block;
  thread.block_index = position_in(launch_.grid, block_index);
  thread.grid_size = launch_.grid;
  for (uint32_t i = 0; i < lanes_.size(); ++i) {
    thread.local = locals + i * kLocalBytes;
    thread.lane = i % kWarpSize;
    thread.warp = i / kWarpSize;
    thread.index = position_in(launch_.block, i);
    lanes_[i].thread = thread;
    lanes_[i].state = State::kReady;
    lanes_[i].fiber =
        make_fiber({stacks + i * kStackBytes, kStackBytes}, [] { running->run_current_thread(); });
  }
}

void Scheduler::run_block(uint64_t index, uint64_t turn) {
  reversed_ = turn % 2 != 0;
  shared_.assign(launch_.kernel->shared_bytes, std::byte(0xA5 + turn));
  stores_ = 0;
  victim_ = next_victim_ = nullptr;
  start_threads(index);
  const size_t warps = (lanes_.size() + kWarpSize - 1) / kWarpSize;
  do {
    for (size_t i = 0; i < warps; ++i) run_warp(reversed_ ? warps - 1 - i : i);
  } while (release_barrier());
  if (std::byte* victim = victim_ != nullptr ? victim_ : next_victim_) *victim ^= std::byte{1};
}

void Scheduler::run_warp(size_t index) {
  const size_t first = index * kWarpSize;
  warp_ = std::span(lanes_).subspan(first, std::min<size_t>(kWarpSize, lanes_.size() - first));
  ready_ = ~0u >> (kWarpSize - warp_.size());
  while (ready_ != 0) {
    gpu_sim_switch_fiber(&own_fiber_, next_fiber());
    count_instructions();
    release_warp_meetings();
  }
}

void Scheduler::count_instructions() {
  uint64_t sum = 0;
  uint64_t most = 0;
  for (Lane& lane : warp_) {
    sum += lane.thread.instructions;
    most = std::max(most, std::exchange(lane.thread.instructions, 0));
  }
  cost_.thread_instructions += sum;
  cost_.issue_slots += most;
}

void Scheduler::release_warp_meetings() {
  Lane* stuck = nullptr;
  for (Lane& leader : warp_) {
    if (leader.state != State::kAtWarpMeeting) continue;
    uint32_t arrived = 0;
    for (size_t i = 0; i < warp_.size(); ++i) {
      const Lane& lane = warp_[i];
      const bool same =
          lane.state == leader.state && lane.meeting == leader.meeting && lane.mask == leader.mask;
      arrived |= uint32_t{same} << i;
    }
    if (arrived != leader.mask) {
      stuck = &leader;
      continue;
    }
    uint32_t nonzero = exchange_.nonzero & ~arrived;
    for (uint32_t rest = arrived; rest != 0; rest &= rest - 1) {
      const int i = std::countr_zero(rest);
      exchange_.values[i] = warp_[i].value;
      nonzero |= uint32_t{warp_[i].value != 0} << i;
      warp_[i].state = State::kReady;
    }
    exchange_.nonzero = nonzero;
    ready_ |= arrived;
  }
  if (stuck != nullptr && ready_ == 0) {
    current_ = stuck;
    fault("divergence: lanes in the mask never reach this *.sync instruction", stuck->mask);
  }
}

bool Scheduler::release_barrier() {
  const Lane& first = lanes_.front();
  votes_ = 0;
  for (Lane& lane : lanes_) {
    current_ = &lane;
    if (lane.state != first.state || lane.meeting != first.meeting)
      fault("divergence: only some threads reach this barrier", lane.meeting);
    votes_ += lane.value;
  }
  return first.state == State::kAtBarrier;
}

}  // namespace

void fault(const char* what, uint64_t detail) {
  running->describe_fault(what, detail);
  std::abort();
}

const WarpExchange& meet_warp(uint32_t opcode, uint32_t mask, uint64_t value) {
  return running->meet_warp(opcode, mask, value);
}

uint32_t meet_block(uint32_t barrier, bool vote) {
  return running->meet_block(barrier, vote);
}

void note_store(std::byte* bytes) {
  running->note_store(bytes);
}

Cost run(Launch& launch) {
  // Counted across launches, so that kernels of one block see both orders too.
  static uint64_t turn = 0;
  Scheduler scheduler(launch);
  running = &scheduler;
  for (uint64_t block = 0; block < launch.grid.volume(); ++block) scheduler.run_block(block, turn++);
  running = nullptr;
  return scheduler.cost();
}

}  // namespace gpu_sim
