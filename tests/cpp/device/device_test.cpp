#include "device/device.h"

#include <gtest/gtest.h>

#include <iostream>
#include <string>
#include <vector>

#include "base/fail.h"
#include "device/work_queue.h"

namespace tidemill::device {
namespace {

// The CPU back end with random delays, and the GPU where there is one.
std::vector<std::shared_ptr<Device>> devices() {
  std::vector<std::shared_ptr<Device>> all = {open_cpu({.max_jitter_seconds = 2e-4})};
  try {
    all.push_back(open_cuda(0));
  } catch (const Error& error) {
    std::cout << "Testing the CPU device alone: " << error.what() << '\n';
  }
  return all;
}

TEST(Device, AnEventOrdersTwoStreams) {
  for (const auto& device : devices()) {
    const Buffer host(2);
    const Memory pinned = device->pin(host.bytes());
    const Memory memory = device->allocate(1);
    const auto up = device->make_stream();
    const auto down = device->make_stream();
    for (uint8_t round = 1; round < 30; ++round) {
      host.data()[0] = std::byte{round};
      up->fill({memory.get(), 1}, 0xFF);
      up->upload({memory.get(), host.data(), 1});
      down->wait(up->record());
      down->download({host.data() + 1, memory.get(), 1});
      down->record()->synchronize();
      ASSERT_EQ(host.data()[1], std::byte{round});
    }
  }
}

TEST(Device, CopiesRowsWithStrides) {
  for (const auto& device : devices()) {
    const std::string from = "ab.cd.ef.";
    std::string to = "--------";
    const Memory memory = device->allocate(6);
    const auto stream = device->caller_stream(0);
    stream->upload({memory.get(), reinterpret_cast<const std::byte*>(from.data()), 2, 3, 2, 3});
    stream->download({reinterpret_cast<std::byte*>(to.data()), memory.get(), 2, 3, 3, 2});
    stream->synchronize();
    EXPECT_EQ(to, "ab-cd-ef");
  }
}

TEST(Device, AMissingGpuIsAnError) {
  EXPECT_THROW(open_cuda(99), Error);
}

TEST(CpuDevice, MemoryIsCappedAndGivenBack) {
  const auto device = open_cpu({.memory_limit = 1000});
  Memory first = device->allocate(600);
  EXPECT_THROW(device->allocate(600), OutOfMemory);
  first.reset();
  EXPECT_NE(device->allocate(1000), nullptr);
}

TEST(CpuDevice, ASlowLinkTakesItsTime) {
  const auto device = open_cpu({.link_bytes_per_second = 1e5});
  const Buffer host(1000);
  const Memory memory = device->allocate(1000);
  const auto stream = device->make_stream();
  const auto start = stream->record_timed();
  stream->upload({memory.get(), host.data(), 1000});
  EXPECT_GE(stream->record_timed()->seconds_since(*start), 0.0099);
}

TEST(WorkQueue, KeepsTheFirstErrorAndRunsTheRest) {
  WorkQueue queue;
  bool ran = false;
  queue.push([] { fail<CorruptionError>("first"); });
  queue.push([] { fail("second"); });
  const auto ticket = queue.push([&] { ran = true; });
  EXPECT_THROW(queue.wait(ticket), CorruptionError);
  EXPECT_TRUE(ran);
  EXPECT_NO_THROW(queue.wait_for_all());
}

}  // namespace
}  // namespace tidemill::device
