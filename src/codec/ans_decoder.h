// Reads the ANS method's payload on the host.
#pragma once

#include <array>
#include <vector>

#include "codec/kernels.h"

namespace tidemill::codec {

class AnsDecoder {
 public:
  explicit AnsDecoder(const Kernels& kernels) : kernels_(kernels) {}

  // Whether the payload is well formed. It trusts no field.
  bool decode(ConstBytes chunk, Grid grid, std::byte* data, size_t stride);

 private:
  bool read_side_data(ConstBytes chunk);
  bool read_stream(ConstBytes chunk, ConstBytes stream, size_t first, std::byte* data, size_t stride);

  const Kernels& kernels_;
  Grid grid_{};
  AnsHeader header_{};
  AnsLayout at_{};
  // Filled only when the chunk has a row map.
  std::vector<uint16_t> live_;
  Scratch<uint32_t> table_;
  Scratch<int16_t> col_terms_;
  Scratch<uint16_t> symbols_;
  std::array<Scratch<uint16_t>, 4> limbs_;
};

}  // namespace tidemill::codec
