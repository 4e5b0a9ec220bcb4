#include "codec/ans_decoder.h"

#include <algorithm>

#include "codec/runs.h"

namespace tidemill::codec {
namespace {

constexpr size_t kBlockReach = kBlock / kLanes * kGroupReach;

}  // namespace

std::optional<uint64_t> AnsDecoder::decode(ConstBytes chunk, Grid grid, std::byte* data, size_t stride) {
  chunk_ = chunk;
  data_ = data;
  stride_ = stride;
  grid_ = grid;
  terms_ = 0;
  if (!read_payload()) return std::nullopt;
  // The runs leave out rows of zeros, and may start within a word unless rows are whole words.
  if (assembles() && !header_.has(kHasRowMap) && grid.row_bytes() % 8 == 0) return mix(grid.bytes()) + terms_;
  return kernels_.digest({data, grid.row_bytes(), grid.rows, stride}).checksum;
}

bool AnsDecoder::read_payload() {
  if (chunk_.size() < kRowMapOffset) return false;
  header_ = load<AnsHeader>(&chunk_[kChunkHeaderBytes]);
  if (!header_.suits(grid_) || !read_row_map() || !read_side_data()) return false;

  std::array<Stream, kMaxStreams> streams{};
  size_t next = at_.streams;
  for (size_t i = 0; i < at_.stream_count; ++i) {
    const size_t words = load<uint16_t>(&chunk_[at_.directory + 2 * i]);
    if (words < kStateWords) return false;
    const size_t first = i * at_.stream_values;
    streams[i] = {next, next + 2 * words, first, std::min<size_t>(at_.stream_values, at_.values - first)};
    next += 2 * words;
  }
  if (next != chunk_.size()) return false;

  const ConstBytes tail = chunk_.last(std::min(chunk_.size(), kBlockReach));
  std::memcpy(tail_.reserve(2 * kBlockReach), tail.data(), tail.size());
  // Batches of even size, because a stream alone is slow.
  std::span<Stream> rest(streams.data(), at_.stream_count);
  while (!rest.empty()) {
    const size_t batch = ceil_div(rest.size(), ceil_div(rest.size(), kMaxCursors));
    if (!read_streams(rest.first(batch))) return false;
    rest = rest.subspan(batch);
  }
  return true;
}

bool AnsDecoder::read_row_map() {
  if (chunk_.size() < planes_offset(grid_, header_)) return false;
  live_.clear();
  for (uint32_t row = 0; header_.has(kHasRowMap) && row < grid_.rows; ++row) {
    if ((chunk_[kRowMapOffset + row / 8] >> row % 8 & std::byte{1}) != std::byte{0}) {
      live_.push_back(row);
    } else {
      std::memset(data_ + row * stride_, 0, grid_.row_bytes());
    }
  }
  at_ = AnsLayout::of(grid_, header_, header_.has(kHasRowMap) ? live_.size() : grid_.rows);
  return true;
}

bool AnsDecoder::read_side_data() {
  Starts starts;
  if (chunk_.size() < at_.streams) return false;
  if (!read_table(reinterpret_cast<const uint8_t*>(&chunk_[at_.table]), header_.symbols(), starts))
    return false;
  kernels_.make_decode_table(starts, header_, table_.reserve(kSlots));
  const auto* terms = reinterpret_cast<const int8_t*>(&chunk_[at_.col_terms]);
  const size_t count = at_.table - at_.col_terms;
  std::copy_n(terms, count, col_terms_.reserve(count));
  return true;
}

bool AnsDecoder::read_streams(std::span<Stream> streams) {
  std::array<Cursor, kMaxCursors> cursors;
  uint16_t* symbols = symbols_.reserve(streams.size() * kBlock);
  for (size_t i = 0; i < streams.size(); ++i) {
    cursors[i] = {load<decltype(Cursor::states)>(&chunk_[streams[i].next]), nullptr, symbols + i * kBlock, 0,
                  kLanes * grid_.width};
    streams[i].next += 2 * kStateWords;
  }
  const size_t tail_start = chunk_.size() - std::min(chunk_.size(), kBlockReach);

  // Only the last stream can be shorter than the others.
  for (size_t active = streams.size(); active > 0;) {
    const size_t groups = ceil_div(std::min(kBlock, streams[active - 1].count), kLanes);
    std::array<const std::byte*, kMaxCursors> starts{};
    for (size_t i = 0; i < active; ++i) {
      cursors[i].destination =
          reinterpret_cast<uintptr_t>(address(streams[i].first / grid_.cols, streams[i].first % grid_.cols));
      const size_t next = streams[i].next;
      cursors[i].next = starts[i] = next < tail_start ? &chunk_[next] : tail_.data() + (next - tail_start);
    }
    kernels_.decode({cursors.data(), active}, groups, header_, table_.data());
    for (size_t i = 0; i < active; ++i) {
      Stream& stream = streams[i];
      stream.next += cursors[i].next - starts[i];
      if (stream.next > stream.end) return false;
      const size_t count = std::min(groups * kLanes, stream.count);
      write_values(cursors[i].symbols, stream.first, count);
      stream.first += count;
      stream.count -= count;
    }
    for (; active > 0 && streams[active - 1].count == 0; --active) {
      const auto& states = cursors[active - 1].states;
      if (std::count(states.begin(), states.end(), kLowestState) != kLanes) return false;
      if (streams[active - 1].next != streams[active - 1].end) return false;
    }
  }
  return true;
}

void AnsDecoder::write_values(const uint16_t* symbols, size_t first, size_t count) {
  const size_t groups = ceil_div(count, kLanes);
  std::array<const std::byte*, 4> limbs{};
  for (uint32_t limb = 0; limb < grid_.limbs(); ++limb) {
    const uint32_t plain = header_.plain_in(limb);
    limbs[limb] = &chunk_[at_.plane(header_, limb) + first / kLanes * 4 * count_ones(plain)];
    if (plain == 0xFFFF) continue;
    uint16_t* unpacked = limbs_[limb].reserve(kBlock);
    kernels_.unpack(limbs[limb], groups, plain, unpacked);
    limbs[limb] = reinterpret_cast<const std::byte*>(unpacked);
  }

  runs_.clear();
  for_each_run(first, count, grid_.cols, [&](size_t row, size_t col, size_t offset, size_t length) {
    Run& run = runs_.emplace_back();
    run.values = address(row, col);
    run.first_word = (first + offset) * grid_.width / 8;
    run.col_terms = header_.has(kHasColTerms) ? col_terms_.data() + col : nullptr;
    run.count = length;
    run.base =
        header_.base + (header_.has(kHasRowTerms) ? load<uint16_t>(&chunk_[at_.row_terms + 2 * row]) : 0);
  });

  uint16_t* heads = limbs_[header_.limb].data();
  if (assembles()) {
    terms_ += kernels_.assemble(runs_, header_, symbols, heads, grid_.width == 4 ? limbs[0] : nullptr);
    return;
  }
  for (const Run& run : runs_) {
    kernels_.to_heads(symbols, run.count, header_, run.base, run.col_terms, heads);
    kernels_.join(limbs.data(), run.count, grid_.width, run.values);
    symbols += run.count;
    heads += run.count;
    for (uint32_t limb = 0; limb < grid_.limbs(); ++limb) limbs[limb] += 2 * run.count;
  }
}

}  // namespace tidemill::codec
