#include "engine/optimizer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/fail.h"

namespace tidemill::engine {
namespace {

// The outer block's array is moved once a step, so it flows through the ring instead of widening it.
constexpr size_t kOuterRingBytes = size_t{32} << 20;

}  // namespace

size_t ring_demand(size_t block, size_t bytes) {
  return block == 0 ? std::min(bytes, kOuterRingBytes) : bytes;
}

Optimizer::Optimizer(std::vector<std::shared_ptr<Block>> blocks, const OptimizerOptions& options)
    : blocks_(std::move(blocks)),
      options_(options),
      disk_(blocks_.empty() ? nullptr : blocks_[0]->disk),
      block_updated_(blocks_.size()),
      disk_update_(options.threads) {
  if (options_.streaming && options_.max_grad_norm) fail("streaming updates cannot clip by the global norm");
  make_gradients();
  if (disk_) open_disk();
  // On the queue, whose threads do the updates. Otherwise pinning or loading would touch this memory first.
  queue_.wait(queue_.push([this] {
    for (size_t block = 0; block < blocks_.size(); ++block) {
      blocks_[block]->place_weights_and_gradient(gradient_of(block).memory(), options_.threads);
    }
  }));
}

void Optimizer::make_gradients() {
  std::vector<size_t> sizes(options_.streaming ? kSlots : blocks_.size());
  for (size_t block = 0; block < blocks_.size(); ++block) {
    sizes[buffer_of(block)] = std::max(sizes[buffer_of(block)], blocks_[block]->gradient_bytes());
  }
  for (size_t buffer = 0; buffer < sizes.size(); ++buffer) {
    const bool on_disk = !options_.streaming && blocks_[buffer]->tier >= Tier::kGradients;
    gradients_.emplace_back(sizes[buffer], offload::Ranges(), on_disk ? &disk_->volume : nullptr, on_disk);
  }
  gradient_read_.resize(sizes.size());
}

void Optimizer::open_disk() {
  size_t largest = 0;
  size_t behind = 0;
  for (size_t index = 0; index < blocks_.size(); ++index) {
    const Block& block = *blocks_[index];
    largest = std::max(largest, block.weights.size() + block.lower.size());
    disk_update_.make_room_for(block, gradient_on_disk(index));
    if (gradient_on_disk(index)) behind = std::max(behind, ring_demand(index, block.gradient_bytes()));
  }
  disk_->open(largest);
  if (behind > 0) write_behind_.emplace(behind, [this](const offload::Done& done) { wait_for_disk(done); });
}

std::vector<Bytes> Optimizer::gradient_buffers() const {
  std::vector<Bytes> buffers;
  buffers.reserve(gradients_.size() + 1);
  for (const offload::Array& gradient : gradients_) buffers.push_back(gradient.memory());
  if (write_behind_) buffers.push_back(write_behind_->memory());
  return buffers;
}

uint64_t Optimizer::state_bytes() const {
  uint64_t bytes = 0;
  for (const offload::Array& gradient : gradients_) bytes += gradient.size();
  for (const auto& block : blocks_) {
    bytes += block->weights.size() + block->lower.size() + block->exp_avg.size() + block->exp_avg_sq.size();
  }
  return bytes;
}

void Optimizer::begin(double lr) {
  throw_if_failed();
  if (torn_) fail("cannot step: the host state is half updated and must be restored first");
  // A step that was abandoned may have left some, and they must not land on top of this one's.
  if (write_behind_) write_behind_->drain();
  lr_ = lr;
  queue_.push([this] { sum_of_squares_ = 0; });
}

std::exception_ptr Optimizer::failure() const {
  const MutexLock lock(failure_mutex_);
  return failure_;
}

void Optimizer::set_failure(std::exception_ptr failure) {
  const MutexLock lock(failure_mutex_);
  failure_ = std::move(failure);
}

void Optimizer::throw_if_failed() const {
  if (const std::exception_ptr error = failure()) std::rethrow_exception(error);
}

void Optimizer::wait(device::WorkQueue::Ticket ticket, size_t block) {
  const double start = timeline_.now();
  queue_.wait(ticket);
  timeline_.add("host", "update_wait", block, start);
  throw_if_failed();
}

void Optimizer::wait_for(size_t block) {
  wait(block_updated_.at(block), block);
}

void Optimizer::wait_for_all() {
  queue_.wait_for_all();
  throw_if_failed();
}

std::function<void()> Optimizer::update_waiter(size_t block) {
  return [this, ticket = block_updated_.at(block)] { queue_.await(ticket); };
}

void Optimizer::wait_for_disk(const offload::Done& done) {
  if (done.wait_for(std::chrono::seconds(0)) == std::future_status::ready) return;
  const double start = timeline_.now();
  done.wait();
  timeline_.add("host", "disk_wait", 0, start);
}

Bytes Optimizer::gradient(size_t block) {
  const size_t bytes = blocks_.at(block)->gradient_bytes();
  if (gradient_on_disk(block)) fail("this block's gradient is on disk, and has no buffer of its own");
  wait(gradient_read_[buffer_of(block)], block);
  return gradient_of(block).memory().first(bytes);
}

void Optimizer::add_to_norm(size_t block, std::function<double()> measure) {
  gradient_read_.at(buffer_of(block)) = queue_.push([this, measure = std::move(measure)] {
    // If measuring throws, the update that follows must not trust the buffer.
    const double so_far = std::exchange(sum_of_squares_, NAN);
    sum_of_squares_ = so_far + measure();
  });
}

void Optimizer::land(size_t block, std::shared_ptr<device::Event> arrival) {
  add_to_norm(block, [this, block, arrival = std::move(arrival)] {
    if (arrival) arrival->synchronize();
    const double start = timeline_.now();
    const double sum = blocks_[block]->sum_of_squares(gradient_of(block).memory(), options_.threads);
    timeline_.add("optimizer", "norm", block, start);
    return sum;
  });
  if (options_.streaming) queue_update(block, AdamWStep(options_.adamw, lr_, steps_ + 1, 1));
}

void Optimizer::land_on_disk(size_t block, const offload::Fetch& fetch) {
  wait(gradient_read_.at(block), block);
  const Layout& layout = blocks_[block]->layout;
  const auto sums = std::make_shared<std::vector<double>>(ceil_div(layout.trainable, kItemElements));
  const auto measure = [sums, &layout](uint64_t offset, ConstBytes piece) {
    const size_t item_bytes = kItemElements * layout.element_bytes;
    for (size_t done = 0; done < piece.size(); done += item_bytes) {
      (*sums)[(offset + done) / item_bytes] =
          sum_of_squares(piece.data() + done, layout.bfloat16,
                         std::min(item_bytes, piece.size() - done) / layout.element_bytes);
    }
  };
  add_to_norm(block, [sums, writes = write_behind_->write(gradient_of(block), fetch, measure)] {
    for (const offload::Done& write : writes) write.get();
    return std::accumulate(sums->begin(), sums->end(), 0.0);
  });
}

void Optimizer::update(size_t index, const AdamWStep& step) {
  Block& block = *blocks_[index];
  const double start = timeline_.now();
  const double stalled_before = disk_ ? disk_->volume.stalled_seconds() : 0;
  block.make_writable();
  if (block.exp_avg.on_disk()) {
    disk_update_.run(block, step, gradient_of(index));
  } else {
    block.update(step, gradient_of(index).memory(), options_.threads);
  }
  const double stalled = disk_ ? disk_->volume.stalled_seconds() - stalled_before : 0;
  if (stalled > 0) {
    block.region->report_delay(stalled);
    timeline_.add({"optimizer", "checkpoint_wait", index, start, start + stalled});
  }
  timeline_.add("optimizer", "update", index, start + stalled);
}

void Optimizer::queue_update(size_t block, const AdamWStep& step) {
  blocks_[block]->region->announce_write();
  block_updated_[block] = gradient_read_[buffer_of(block)] = queue_.push([this, block, step] {
    snapshot::Region& region = *blocks_[block]->region;
    try {
      const double start = timeline_.now();
      if (region.begin_write() > 0) timeline_.add("optimizer", "checkpoint_wait", block, start);
      throw_if_failed();
      if (std::isfinite(sum_of_squares_)) {
        if (options_.streaming) torn_ = true;
        update(block, step);
      }
    } catch (...) {
      set_failure(std::current_exception());
      torn_ = true;
      region.end_write(std::current_exception());
      return;
    }
    region.end_write();
  });
}

StepOutcome Optimizer::finish(const std::function<void()>& before_commit,
                              const std::function<double(double)>& total) {
  wait(UINT64_MAX, 0);
  if (before_commit && !options_.streaming) before_commit();
  const double norm = std::sqrt(total ? total(sum_of_squares_) : sum_of_squares_);
  if (!std::isfinite(norm)) return {norm, false};
  ++steps_;
  torn_ = false;
  if (!options_.streaming) {
    // The 1e-6 is torch.nn.utils.clip_grad_norm_'s.
    const double clip = options_.max_grad_norm ? std::min(1.0, *options_.max_grad_norm / (norm + 1e-6)) : 1;
    const AdamWStep step(options_.adamw, lr_, steps_, clip);
    for (size_t block = 0; block < blocks_.size(); ++block) {
      if (blocks_[block]->gradient_bytes() > 0) queue_update(block, step);
    }
  }
  return {norm, true};
}

void Optimizer::begin_overwrite() {
  // In a resumed run, the restore would be the first to touch them.
  queue_.push([this] {
    for (const auto& block : blocks_) block->place_moments(options_.threads);
  });
  queue_.wait_for_all();
  for (const auto& block : blocks_) {
    block->region->announce_write();
    block->region->begin_write();
    block->region->end_write();
  }
  if (disk_) disk_->volume.wait_until_saved();
  torn_ = true;
  set_failure(nullptr);
}

void Optimizer::end_overwrite(uint64_t steps) {
  steps_ = steps;
  ++overwrites_;
  torn_ = false;
}

}  // namespace tidemill::engine
