#include "snapshot/downloads.h"

#include "codec/batch/transfer.h"

namespace tidemill::snapshot {

Downloads::Downloads(std::shared_ptr<device::Device> device, device::Stream& stream, Capture& capture)
    : device_(std::move(device)), stream_(stream), capture_(capture) {}

Downloads::~Downloads() {
  if (!open_.empty() || !groups_.empty()) codec::drain(stream_);
}

void Downloads::fetch(Captured chunk, const codec::TileView& rows, bool joins) {
  const size_t row_bytes = rows.shape.row_bytes();
  if (rows.stride == row_bytes)
    return fetch(std::move(chunk), ConstBytes(rows.data, rows.shape.bytes()), joins);
  fetch_rows(std::move(chunk), {nullptr, rows.data, row_bytes, rows.shape.rows, row_bytes, rows.stride},
             false);
  send_run();
}

void Downloads::fetch(Captured chunk, ConstBytes bytes, bool joins) {
  fetch_rows(std::move(chunk), {nullptr, bytes.data(), bytes.size()}, joins);
}

void Downloads::fetch_rows(Captured chunk, device::Copy copy, bool joins) {
  copy.to = place(std::move(chunk), copy.row_bytes * copy.rows);
  if (joins && run_.to != nullptr && copy.to - run_.to == copy.from - run_.from) {
    run_.row_bytes = copy.to - run_.to + copy.row_bytes;
    return;
  }
  send_run();
  run_ = copy;
}

std::byte* Downloads::place(Captured chunk, size_t size) {
  if (!block_ || used_ + size > capture_.pool().block_bytes()) take_block();
  std::byte* home = block_.get() + std::exchange(used_, used_ + round_up(size, codec::kPackedGrain));
  chunk.bytes = {home, size};
  chunk.block = block_;
  open_.push_back(std::move(chunk));
  return home;
}

void Downloads::take_block() {
  StagingPool& pool = capture_.pool();
  send_run();
  block_ = nullptr;
  used_ = 0;
  block_ = pool.try_acquire(StagingPool::kDevice);
  if (!block_) {
    // Blocks come back only from the encoders, so they must first get what is held here.
    release();
    block_ = pool.acquire(StagingPool::kDevice, false, [&] { return capture_.failed(); });
  }
  capture_.throw_if_failed();
  pool.await_pinning(block_, device_);
}

void Downloads::send_run() {
  if (run_.to != nullptr) stream_.download(std::exchange(run_, {}));
}

std::shared_ptr<device::Event> Downloads::close_group() {
  send_run();
  auto landed = stream_.record();
  groups_.push_back({std::exchange(open_, {}), landed});
  return landed;
}

void Downloads::stage_groups(size_t count) {
  for (; staged_groups_ < count; ++staged_groups_, groups_.pop_front()) {
    for (Captured& chunk : groups_.front().chunks) capture_.stage(std::move(chunk));
  }
}

void Downloads::await_groups(size_t count) {
  if (count <= staged_groups_) return;
  groups_[count - staged_groups_ - 1].landed->synchronize();
  stage_groups(count);
}

void Downloads::release() {
  if (!open_.empty()) close_group();
  await_groups(closed_groups());
  block_ = nullptr;
}

}  // namespace tidemill::snapshot
