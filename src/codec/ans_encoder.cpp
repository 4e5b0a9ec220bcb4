#include "codec/ans_encoder.h"

#include <algorithm>
#include <array>
#include <bitset>

#include "codec/runs.h"

namespace tidemill::codec {
namespace {

bool is_zero(const std::byte* row, size_t bytes) {
  return row[bytes - 1] == std::byte{0} && std::memcmp(row, row + 1, bytes - 1) == 0;
}

std::byte* as_bytes(uint16_t* limbs) {
  return reinterpret_cast<std::byte*>(limbs);
}

}  // namespace

uint64_t AnsEncoder::start(Grid grid, FloatLayout layout, Rows rows, std::byte* chunk) {
  survey(grid, layout, rows, 0);
  // A float's key is known beforehand, whereas an integer's depends on the bits that the tile uses. Rows of
  // zeros need only their checksum.
  scanned_ = layout.is_float() && suits_one_pass(grid) && survey_.live_rows > grid.rows / 2;
  const Digest digest = scanned_ ? scan(chunk) : kernels_.digest(rows);
  survey_.used = Survey::fold(digest.used, grid.width);
  return digest.checksum;
}

// Reads the tile once, for its checksum, its limbs and its terms. It expects a low limb to use all its bits.
Digest AnsEncoder::scan(std::byte* chunk) {
  const Grid grid = survey_.grid;
  const AnsHeader fine = survey_.open(kFineKey, 0);
  // A row of zeros is written where the next live row will be, or after the last.
  uint16_t* heads = heads_.reserve(round_up(grid.rows * grid.cols, kLanes));
  std::byte* plane = chunk + planes_offset(grid, fine);
  Digest digest{mix(grid.bytes()), 0};
  start_terms();
  for (uint32_t row = 0, live = 0; row < grid.rows; ++row) {
    const size_t first = size_t{live} * grid.cols;
    const Scan found = kernels_.scan(rows_.data + row * rows_.stride, grid.cols,
                                     row * ceil_div(rows_.row_bytes, 8), rows_.prefetch_distance(), fine,
                                     heads + first, grid.width == 4 ? plane + 2 * first : nullptr);
    digest.checksum += found.terms;
    digest.used |= found.used;
    if (live_.empty() || (live < live_.size() && live_[live] == row)) add_terms(live++, fine, found.keys);
  }
  return digest;
}

void AnsEncoder::survey(Grid grid, FloatLayout layout, Rows rows, uint64_t used) {
  rows_ = rows;
  live_.clear();
  for (uint32_t row = 0; grid.rows <= kMaxTerms && row < grid.rows; ++row) {
    if (!is_zero(rows.data + row * rows.stride, rows.row_bytes)) live_.push_back(row);
  }
  const auto live_rows = live_.empty() ? grid.rows : static_cast<uint32_t>(live_.size());
  survey_ = {grid, layout, live_rows, Survey::fold(used, grid.width)};
}

bool AnsEncoder::finds_repeats() const {
  const RepeatProbe probe{survey_.live_rows, survey_.grid.row_bytes() / 8};
  std::bitset<32 * RepeatProbe::kSetWords> seen;
  uint32_t collisions = 0;
  // A batch's words are all read before any is counted, so that their cache misses overlap.
  std::array<uint64_t, 64> words{};
  for (uint32_t first = 0; first < probe.count(); first += words.size()) {
    const uint32_t batch = lesser(probe.count() - first, words.size());
    for (uint32_t i = 0; i < batch; ++i) {
      const Position at = probe.word(first + i);
      words[i] = load<uint64_t>(live_row(at.row) + 8 * at.col);
    }
    for (uint32_t i = 0; i < batch; ++i) {
      const uint32_t bit = RepeatProbe::bit(words[i]);
      collisions += seen[bit];
      seen[bit] = true;
    }
  }
  return probe.found(collisions);
}

std::optional<size_t> AnsEncoder::encode(std::byte* chunk) {
  const Grid grid = survey_.grid;
  // The candidates differ only within the head, so the planes of the limbs below it can be written first.
  const AnsHeader fine = survey_.open(kFineKey, 0);
  const AnsLayout early = AnsLayout::of(grid, fine, survey_.live_rows);
  if (early.plane(fine, fine.limb) >= grid.bytes()) return std::nullopt;
  split_limbs(fine, early, chunk);
  if (!scanned_ && survey_.candidates() > kByRow) {
    start_terms();
    for (uint32_t row = 0; row < survey_.live_rows; ++row) {
      add_terms(row, fine, kernels_.sum_keys(heads_.data() + row * grid.cols, grid.cols, fine));
    }
  }
  finish_terms();

  Starts starts;
  const Fit best = choose_model(fine, starts);
  if (!worth_coding(best, grid)) return std::nullopt;
  const AnsLayout at = AnsLayout::of(grid, best.header, survey_.live_rows);
  write_side_data(best.header, at, starts, chunk);
  return write_streams(best.header, at, starts, chunk);
}

// Leaves the heads in heads_, and the other limbs in their planes.
void AnsEncoder::split_limbs(const AnsHeader& header, const AnsLayout& at, std::byte* chunk) {
  const Grid grid = survey_.grid;
  const size_t padded = size_t{at.groups} * kLanes;
  uint16_t* heads = heads_.reserve(padded);
  std::fill(heads + at.values, heads + padded + kOverrun, 0);
  const auto split = [&](size_t row, uint32_t limb, std::byte* to) {
    kernels_.split(live_row(row), grid.cols, grid.width, limb, to + 2 * row * grid.cols);
  };

  std::array<std::byte*, 4> whole{};
  bool split_already = scanned_;
  for (uint32_t limb = 0; limb < header.limb; ++limb) {
    std::byte* plane = chunk + at.plane(header, limb);
    if (header.plain_in(limb) == 0xFFFF) {
      whole[limb] = plane;
      std::memset(plane + 2 * at.values, 0, 2 * (padded - at.values));
    } else if (header.plain_in(limb) != 0) {
      for (size_t row = 0; row < survey_.live_rows; ++row) split(row, limb, as_bytes(heads));
      kernels_.pack(heads, at.groups, header.plain_in(limb), plane);
      split_already = false;
    }
  }
  for (size_t row = 0; !split_already && row < survey_.live_rows; ++row) {
    for (uint32_t limb = 0; limb < header.limb; ++limb) {
      if (whole[limb] != nullptr) split(row, limb, whole[limb]);
    }
    split(row, header.limb, as_bytes(heads));
  }
}

void AnsEncoder::start_terms() {
  sampled_ = 0;
  if (survey_.candidates() > kByRow) row_terms_.reserve(survey_.live_rows);
  const size_t cols = survey_.grid.cols;
  if (survey_.candidates() > kByRowAndColumn) std::fill_n(col_terms_.reserve(cols), cols + kOverrun, 0);
}

// Takes the live rows in order, once their heads are in heads_.
void AnsEncoder::add_terms(uint32_t row, const AnsHeader& fine, KeySum keys) {
  if (survey_.candidates() <= kByRow) return;
  const uint16_t mean = row_terms_.data()[row] = rounded_mean(keys.sum, keys.nonzero);
  if (survey_.candidates() > kByRowAndColumn && survey_.column_sample_row(sampled_) == row) {
    const size_t cols = survey_.grid.cols;
    kernels_.add_deviations(heads_.data() + row * cols, cols, fine, mean, col_terms_.data());
    ++sampled_;
  }
}

void AnsEncoder::finish_terms() {
  if (survey_.candidates() <= kByRowAndColumn) return;
  int16_t* sums = col_terms_.data();
  // NOLINTNEXTLINE(bugprone-signed-char-misuse): a term is a number.
  for (size_t col = 0; col < survey_.grid.cols; ++col) sums[col] = column_term(sums[col], sampled_);
}

Fit AnsEncoder::choose_model(const AnsHeader& fine, Starts& starts) {
  const Survey survey = survey_;
  const uint32_t samples = survey.samples();
  const uint32_t candidates = survey.candidates();
  // The sample's heads, its row terms, its whole terms, and its symbols under each candidate.
  const size_t room = samples + kOverrun;
  uint16_t* heads = symbols_.reserve((3 + kCandidates) * room);
  auto* by_row = reinterpret_cast<int16_t*>(heads + room);
  auto* by_both = reinterpret_cast<int16_t*>(heads + 2 * room);
  uint16_t* bins = heads + 3 * room;
  for (uint32_t i = 0; i < samples; ++i) {
    const Position at = survey.sample(i);
    heads[i] = heads_.data()[at.row * survey.grid.cols + at.col];
    if (candidates > kByRow) by_row[i] = static_cast<int16_t>(row_terms_.data()[at.row]);
    if (candidates > kByRowAndColumn)
      by_both[i] = static_cast<int16_t>(by_row[i] + col_terms_.data()[at.col]);
  }
  const KeySum keys = kernels_.sum_keys(heads, samples, fine);

  std::array<Fit, kCandidates> fits{};
  Histogram counts[kCandidates] = {};
  const std::array<const int16_t*, kCandidates> terms{nullptr, nullptr, by_row, by_both};
  const auto open = [&](uint32_t candidate) {
    return survey.open(candidate, rounded_mean(keys.sum, keys.nonzero));
  };
  for (uint32_t candidate = 0; candidate < candidates; ++candidate) {
    const AnsHeader header = open(candidate);
    kernels_.to_symbols(heads, samples, header, header.base, terms[candidate], bins + candidate * room);
  }
  // The candidates take turns, because counting the same bin twice running has to wait.
  for (uint32_t i = 0; i < samples; ++i) {
    for (uint32_t candidate = 0; candidate < candidates; ++candidate)
      ++counts[candidate][bins[candidate * room + i]];
  }
  for (uint32_t candidate = 0; candidate < candidates; ++candidate) {
    fits[candidate] = fit(survey, open(candidate), counts[candidate]);
  }
  const uint32_t best = smallest(fits.data(), candidates);
  share_slots(counts[best], fits[best].header.symbols(), samples, starts);
  return fits[best];
}

void AnsEncoder::write_side_data(const AnsHeader& header, const AnsLayout& at, const Starts& starts,
                                 std::byte* chunk) {
  store(chunk + kChunkHeaderBytes, header);
  if (header.has(kHasRowMap)) {
    std::fill(chunk + kRowMapOffset, chunk + at.planes, std::byte{0});
    for (const uint16_t row : live_) chunk[kRowMapOffset + row / 8] |= std::byte{1} << row % 8;
  }
  if (header.has(kHasRowTerms)) std::memcpy(chunk + at.row_terms, row_terms_.data(), 2 * survey_.live_rows);
  for (uint32_t i = 0; i < at.table - at.col_terms; ++i) {
    chunk[at.col_terms + i] = static_cast<std::byte>(col_terms_.data()[i]);
  }
  std::fill(chunk + at.table, chunk + at.streams, std::byte{0});
  write_table(starts, header.symbols(), reinterpret_cast<uint8_t*>(chunk + at.table));
}

std::optional<size_t> AnsEncoder::write_streams(const AnsHeader& header, const AnsLayout& at,
                                                const Starts& starts, std::byte* chunk) {
  std::array<uint32_t, kMaxSymbols> table{};
  for (uint32_t symbol = 0; symbol < header.symbols(); ++symbol) table[symbol] = encode_entry(starts, symbol);
  const size_t longest = std::min(at.stream_values, at.groups * kLanes);
  const size_t most_words = 2 * longest + kStateWords + kOverrun;
  uint16_t* symbols = symbols_.reserve(longest);
  uint16_t* const end = words_.reserve(most_words) + most_words;
  const uint32_t plain = header.plain_in(header.limb);
  std::byte* plane = chunk + at.plane(header, header.limb);

  size_t size = at.streams;
  for (size_t stream = 0; stream < at.stream_count; ++stream) {
    const size_t first = stream * at.stream_values;
    const size_t count = std::min<size_t>(at.stream_values, at.values - first);
    const size_t groups = ceil_div(count, kLanes);
    const uint16_t* heads = heads_.data() + first;
    for_each_run(first, count, survey_.grid.cols, [&](size_t row, size_t col, size_t offset, size_t length) {
      const uint16_t base = header.base + (header.has(kHasRowTerms) ? row_terms_.data()[row] : 0);
      const int16_t* col_terms = header.has(kHasColTerms) ? col_terms_.data() + col : nullptr;
      kernels_.to_symbols(heads + offset, length, header, base, col_terms, symbols + offset);
    });
    std::fill(symbols + count, symbols + groups * kLanes, 0);
    kernels_.pack(heads, groups, plain, plane);
    plane += 4 * groups * count_ones(plain);

    const uint16_t* begin = kernels_.encode(symbols, heads, groups, header, table.data(), end);
    const auto words = static_cast<size_t>(end - begin);
    if (words > kMaxStreamWords || size + 2 * words >= survey_.grid.bytes()) return std::nullopt;
    store(chunk + at.directory + 2 * stream, static_cast<uint16_t>(words));
    std::memcpy(chunk + size, begin, 2 * words);
    size += 2 * words;
  }
  return size;
}

}  // namespace tidemill::codec
