#include "engine/optimizer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/fail.h"

namespace tidemill::engine {

Optimizer::Optimizer(std::vector<std::shared_ptr<Block>> blocks, const OptimizerOptions& options)
    : blocks_(std::move(blocks)), options_(options), block_updated_(blocks_.size()) {
  if (options_.streaming && options_.max_grad_norm) fail("streaming updates cannot clip by the global norm");
  std::vector<size_t> sizes(options_.streaming ? kSlots : blocks_.size());
  for (size_t block = 0; block < blocks_.size(); ++block) {
    sizes[buffer_of(block)] = std::max(sizes[buffer_of(block)], blocks_[block]->gradient_bytes());
  }
  for (const size_t size : sizes) gradients_.push_back(unshared_buffer(size));
  gradient_read_.resize(sizes.size());
  // On the queue, whose threads do the updates. Otherwise pinning or loading would touch this memory first.
  queue_.wait(queue_.push([this] {
    for (size_t block = 0; block < blocks_.size(); ++block) {
      blocks_[block]->place_weights_and_gradient(gradients_[buffer_of(block)].bytes(), options_.threads);
    }
  }));
}

void Optimizer::begin(double lr) {
  if (torn_) fail("cannot step: the host state is half updated and must be restored first");
  lr_ = lr;
  queue_.push([this] { sum_of_squares_ = 0; });
}

void Optimizer::wait(device::WorkQueue::Ticket ticket, size_t block) {
  const double start = timeline_.now();
  queue_.wait(ticket);
  timeline_.add("host", "update_wait", block, start);
}

void Optimizer::wait_for(size_t block) {
  wait(block_updated_.at(block), block);
}

Bytes Optimizer::gradient(size_t block) {
  const size_t bytes = blocks_.at(block)->gradient_bytes();
  wait(gradient_read_[buffer_of(block)], block);
  return gradients_[buffer_of(block)].bytes().first(bytes);
}

void Optimizer::measure(size_t block) {
  const double start = timeline_.now();
  sum_of_squares_ += blocks_[block]->sum_of_squares(gradients_[buffer_of(block)].bytes(), options_.threads);
  timeline_.add("optimizer", "norm", block, start);
}

void Optimizer::land(size_t block, std::shared_ptr<device::Event> arrival) {
  gradient_read_.at(buffer_of(block)) = queue_.push([this, block, arrival = std::move(arrival)] {
    // If the wait throws, the update that follows must not trust the buffer.
    const double so_far = std::exchange(sum_of_squares_, NAN);
    if (arrival) arrival->synchronize();
    sum_of_squares_ = so_far;
    measure(block);
  });
  if (options_.streaming) queue_update(block, AdamWStep(options_.adamw, lr_, steps_ + 1, 1));
}

void Optimizer::queue_update(size_t block, const AdamWStep& step) {
  blocks_[block]->region->announce_write();
  block_updated_[block] = gradient_read_[buffer_of(block)] = queue_.push([this, block, step] {
    snapshot::Region& region = *blocks_[block]->region;
    try {
      double start = timeline_.now();
      if (region.begin_write() > 0) timeline_.add("optimizer", "checkpoint_wait", block, start);
      if (std::isfinite(sum_of_squares_)) {
        if (options_.streaming) torn_ = true;
        start = timeline_.now();
        blocks_[block]->update(step, gradients_[buffer_of(block)].bytes(), options_.threads);
        timeline_.add("optimizer", "update", block, start);
      }
    } catch (...) {
      torn_ = true;
      region.end_write(std::current_exception());
      throw;
    }
    region.end_write();
  });
}

StepOutcome Optimizer::finish(const std::function<void()>& before_commit) {
  wait(UINT64_MAX, 0);
  if (before_commit && !options_.streaming) before_commit();
  const double norm = std::sqrt(sum_of_squares_);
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
  torn_ = true;
}

void Optimizer::end_overwrite(uint64_t steps) {
  steps_ = steps;
  ++overwrites_;
  torn_ = false;
}

}  // namespace tidemill::engine
