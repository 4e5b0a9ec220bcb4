// Writes the ANS method's payload on the host.
#pragma once

#include <optional>
#include <vector>

#include "codec/kernels.h"
#include "codec/model.h"

namespace tidemill::codec {

class AnsEncoder {
 public:
  explicit AnsEncoder(const Kernels& kernels) : kernels_(kernels) {}

  // Starts on a tile that is not all zeros, for `encode` into `chunk`, and returns its checksum. It may write
  // to the chunk already.
  uint64_t start(Grid grid, FloatLayout layout, Rows rows, std::byte* chunk);
  // The part of that which `finds_repeats` needs. `used` is its Digest's.
  void survey(Grid grid, FloatLayout layout, Rows rows, uint64_t used);

  const Survey& surveyed() const { return survey_; }
  bool finds_repeats() const;

  // Fills in the chunk after its header and returns its size, unless it would be no smaller than the tile.
  std::optional<size_t> encode(std::byte* chunk);

 private:
  const std::byte* live_row(size_t index) const {
    return rows_.data + (live_.empty() ? index : live_[index]) * rows_.stride;
  }
  Digest scan(std::byte* chunk);
  void split_limbs(const AnsHeader& header, const AnsLayout& at, std::byte* chunk);
  void start_terms();
  void add_terms(uint32_t row, const AnsHeader& fine, KeySum keys);
  void finish_terms();
  Fit choose_model(const AnsHeader& fine, Starts& starts);
  void write_side_data(const AnsHeader& header, const AnsLayout& at, const Starts& starts, std::byte* chunk);
  std::optional<size_t> write_streams(const AnsHeader& header, const AnsLayout& at, const Starts& starts,
                                      std::byte* chunk);

  const Kernels& kernels_;
  Survey survey_{};
  Rows rows_{};
  // Whether `scan` has split the limbs and added up the terms.
  bool scanned_ = false;
  // How many rows have gone into the column terms.
  uint32_t sampled_ = 0;
  // Empty when every row is live.
  std::vector<uint16_t> live_;
  Scratch<uint16_t> heads_;
  Scratch<uint16_t> row_terms_;
  Scratch<int16_t> col_terms_;
  Scratch<uint16_t> symbols_;
  Scratch<uint16_t> words_;
};

}  // namespace tidemill::codec
