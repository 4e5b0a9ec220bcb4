// Reads the ANS method's payload on the host.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "codec/kernels.h"

namespace tidemill::codec {

class AnsDecoder {
 public:
  explicit AnsDecoder(const Kernels& kernels) : kernels_(kernels) {}

  // The checksum of the values that it wrote, unless the payload is malformed. It trusts no field.
  std::optional<uint64_t> decode(ConstBytes chunk, Grid grid, std::byte* data, size_t stride);

 private:
  // One stream: its unread bytes, as offsets into the chunk, and the values that it has yet to give.
  struct Stream {
    size_t next;
    size_t end;
    size_t first;
    size_t count;
  };

  std::byte* address(size_t live_row, size_t col) const {
    return data_ + (header_.has(kHasRowMap) ? live_[live_row] : live_row) * stride_ + col * grid_.width;
  }
  bool assembles() const { return suits_one_pass(grid_) && header_.limb + 1U == grid_.limbs(); }
  bool read_payload();
  bool read_row_map();
  bool read_side_data();
  bool read_streams(std::span<Stream> streams);
  void write_values(const uint16_t* symbols, size_t first, size_t count);

  const Kernels& kernels_;
  ConstBytes chunk_;
  std::byte* data_ = nullptr;
  size_t stride_ = 0;
  Grid grid_{};
  AnsHeader header_{};
  AnsLayout at_{};
  // The sum of the checksum's terms that `assemble` has returned.
  uint64_t terms_ = 0;
  std::vector<Run> runs_;
  // Filled only when the chunk has a row map.
  std::vector<uint16_t> live_;
  // The chunk's last bytes, with room after them for the kernels to read on.
  Scratch<std::byte> tail_;
  Scratch<uint32_t> table_;
  Scratch<int16_t> col_terms_;
  Scratch<uint16_t> symbols_;
  std::array<Scratch<uint16_t>, 4> limbs_;
};

}  // namespace tidemill::codec
