#include "snapshot/device_witness.h"

#include <xxhash.h>

#include <algorithm>
#include <bit>

#include "base/dtype.h"
#include "base/fail.h"
#include "codec/batch/transfer.h"

namespace tidemill::snapshot {

void DeviceWitness::note(std::vector<const Source*> sources, const codec::Backend* kernels,
                         device::Stream& stream) {
  sources_ = std::move(sources);
  noted_.clear();
  for (size_t i = 0; i < sources_.size(); ++i) noted_[sources_[i]] = {.position = i};
  if (const size_t bytes = 2 * sources_.size() * SamplePoints::kMaxBytes; bytes > samples_.size()) {
    pinning_ = nullptr;
    samples_ = Buffer(std::bit_ceil(bytes));
    pinning_ = device_.pin(samples_.bytes());
  }
  queue_samples(false, stream);
  if (kernels != nullptr) queue_checksums(*kernels, stream);
}

void DeviceWitness::queue_checksums(const codec::Backend& kernels, device::Stream& stream) {
  std::vector<codec::EncodeTask> tasks;
  for (const Source* source : sources_) {
    const codec::Tiling tiling = source->tensor.tiling();
    Noted& noted = noted_[source];
    noted.first_checksum = tasks.size();
    noted.checksums = tiling.count();
    for (uint32_t tile = 0; tile < noted.checksums; ++tile)
      tasks.push_back(source->tensor.task(tiling, tile));
  }
  try {
    checksums_.queue(tasks, kernels, stream);
  } catch (const device::OutOfMemory&) {
    device_.warn_once(device::Trouble::kMemory,
                      formatted("{} has no free memory for the checksums that show a write during a save, so "
                                "only samples are compared. Leave 64 MiB of it free.",
                                device_.name()));
    for (auto& [source, noted] : noted_) noted.checksums = 0;
  } catch (const Error&) {
    // The codec is about to meet the same refusal, and reports it.
    for (auto& [source, noted] : noted_) noted.checksums = 0;
  }
}

Bytes DeviceWitness::sample(size_t position, bool again) const {
  const LiveTensor& tensor = sources_[position]->tensor;
  return samples_.bytes().subspan((2 * position + (again ? 1 : 0)) * SamplePoints::kMaxBytes,
                                  SamplePoints(tensor).count * element_size(tensor.view.dtype));
}

void DeviceWitness::queue_samples(bool again, device::Stream& stream) {
  for (size_t i = 0; i < sources_.size(); ++i) {
    const LiveTensor& tensor = sources_[i]->tensor;
    const SamplePoints points(tensor);
    const size_t size = element_size(tensor.view.dtype);
    if (points.count == 0) continue;
    stream.download(
        {sample(i, again).data(), tensor.address(0), size, points.count, size, points.spacing * size});
  }
}

std::optional<uint64_t> DeviceWitness::checksum(const Source& source, uint32_t tile) const {
  const auto found = noted_.find(&source);
  if (found == noted_.end() || tile >= found->second.checksums) return std::nullopt;
  return checksums_[found->second.first_checksum + tile];
}

uint64_t DeviceWitness::digest(const Source& source) const {
  const Noted& noted = noted_.at(&source);
  const Bytes values = sample(noted.position, false);
  uint64_t sum = XXH3_64bits(values.data(), values.size());
  for (uint32_t tile = 0; tile < noted.checksums; ++tile)
    sum += digest_term(checksums_[noted.first_checksum + tile], tile);
  return sum;
}

const Source* DeviceWitness::resample(device::Stream& stream) {
  codec::drained(stream, [&] { queue_samples(true, stream); });
  stream.synchronize();
  for (size_t i = 0; i < sources_.size(); ++i) {
    if (!std::ranges::equal(sample(i, false), sample(i, true))) return sources_[i];
  }
  return nullptr;
}

}  // namespace tidemill::snapshot
