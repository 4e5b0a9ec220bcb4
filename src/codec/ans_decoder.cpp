#include "codec/ans_decoder.h"

#include <algorithm>

#include "codec/runs.h"

namespace tidemill::codec {

bool AnsDecoder::decode(ConstBytes chunk, Grid grid, std::byte* data, size_t stride) {
  if (chunk.size() < kRowMapOffset) return false;
  grid_ = grid;
  header_ = load<AnsHeader>(&chunk[kChunkHeaderBytes]);
  if (!header_.suits(grid) || chunk.size() < planes_offset(grid, header_)) return false;

  live_.clear();
  for (uint32_t row = 0; header_.has(kHasRowMap) && row < grid.rows; ++row) {
    if ((chunk[kRowMapOffset + row / 8] >> row % 8 & std::byte{1}) != std::byte{0}) {
      live_.push_back(row);
    } else {
      std::memset(data + row * stride, 0, grid.row_bytes());
    }
  }
  at_ = AnsLayout::of(grid, header_, header_.has(kHasRowMap) ? live_.size() : grid.rows);
  if (chunk.size() < at_.streams || !read_side_data(chunk)) return false;

  ConstBytes rest = chunk.subspan(at_.streams);
  for (size_t stream = 0; stream < at_.stream_count; ++stream) {
    const size_t words = load<uint16_t>(&chunk[at_.directory + 2 * stream]);
    if (words < kStateWords || 2 * words > rest.size()) return false;
    if (!read_stream(chunk, rest.first(2 * words), stream * at_.stream_values, data, stride)) return false;
    rest = rest.subspan(2 * words);
  }
  return rest.empty();
}

bool AnsDecoder::read_side_data(ConstBytes chunk) {
  Starts starts;
  if (!read_table(reinterpret_cast<const uint8_t*>(&chunk[at_.table]), header_.symbols(), starts))
    return false;
  uint32_t* table = table_.reserve(kSlots);
  for (uint32_t symbol = 0; symbol < header_.symbols(); ++symbol) {
    for (uint32_t slot = starts[symbol]; slot < starts[symbol + 1]; ++slot) {
      table[slot] = decode_entry(starts, symbol, slot);
    }
  }
  const auto* terms = reinterpret_cast<const int8_t*>(&chunk[at_.col_terms]);
  const size_t count = at_.table - at_.col_terms;
  std::copy_n(terms, count, col_terms_.reserve(count));
  return true;
}

bool AnsDecoder::read_stream(ConstBytes chunk, ConstBytes stream, size_t first, std::byte* data,
                             size_t stride) {
  const size_t count = std::min<size_t>(at_.stream_values, at_.values - first);
  const size_t groups = ceil_div(count, kLanes);
  uint16_t* symbols = symbols_.reserve(groups * kLanes);
  if (!kernels_.decode(stream, groups, header_.escape(), table_.data(), symbols)) return false;

  uint16_t* heads = limbs_[header_.limb].reserve(groups * kLanes);
  for_each_run(first, count, grid_.cols, [&](size_t row, size_t col, size_t offset, size_t length) {
    uint16_t base = header_.base;
    if (header_.has(kHasRowTerms)) base += load<uint16_t>(&chunk[at_.row_terms + 2 * row]);
    const int16_t* col_terms = header_.has(kHasColTerms) ? col_terms_.data() + col : nullptr;
    kernels_.to_heads(symbols + offset, length, header_, base, col_terms, heads + offset);
  });

  std::array<const std::byte*, 4> limbs{};
  for (uint32_t limb = 0; limb < grid_.limbs(); ++limb) {
    const uint32_t plain = header_.plain_in(limb);
    limbs[limb] = &chunk[at_.plane(header_, limb) + first / kLanes * 4 * count_ones(plain)];
    if (plain == 0xFFFF) continue;
    uint16_t* unpacked = limbs_[limb].reserve(groups * kLanes);
    if (limb != header_.limb) std::fill_n(unpacked, groups * kLanes, 0);
    if (plain != 0) kernels_.unpack(limbs[limb], groups, plain, unpacked);
    limbs[limb] = reinterpret_cast<const std::byte*>(unpacked);
  }
  for_each_run(first, count, grid_.cols, [&](size_t row, size_t col, size_t /*offset*/, size_t length) {
    std::byte* to = data + (header_.has(kHasRowMap) ? live_[row] : row) * stride + col * grid_.width;
    kernels_.join(limbs.data(), length, grid_.width, to);
    for (uint32_t limb = 0; limb < grid_.limbs(); ++limb) limbs[limb] += 2 * length;
  });
  return true;
}

}  // namespace tidemill::codec
