#include "base/fail.h"
#include "codec/difference_model.h"
#include "codec/elements.h"
#include "codec/envelope.h"

namespace tidemill::codec {
namespace {

// The room that is left in a chunk: `left()` bytes that it may keep, in memory that may go on further.
class Appender {
 public:
  Appender(Bytes memory, size_t left) : memory_(memory), left_(left) {}

  size_t left() const { return left_; }
  Bytes memory() const { return memory_; }

  // Keeps bytes that were written to memory().
  bool keep(size_t size) {
    if (size > left_) return false;
    memory_ = memory_.subspan(size);
    left_ -= size;
    return true;
  }

  bool append(ConstBytes bytes) {
    std::byte* const to = memory_.data();
    if (!keep(bytes.size())) return false;
    std::ranges::copy(bytes, to);
    return true;
  }

  template <typename T>
  bool append_value(const T& value) {
    return append(std::as_bytes(std::span(&value, 1)));
  }

 private:
  Bytes memory_;
  size_t left_;
};

bool write_tables(const SeriesModel& model, Appender& out) {
  return std::ranges::all_of(
      std::span(model.codes).first(model.header.contexts), [&](const SymbolCodes& codes) {
        const auto stored = stored_codes(codes);
        return out.append_value(static_cast<uint8_t>(stored.data() - codes.data())) &&
               out.append_value(static_cast<uint8_t>(stored.size())) && out.append(std::as_bytes(stored));
      });
}

template <typename T>
TileBytes as_row(const Scratch<T>& words) {
  return {reinterpret_cast<const std::byte*>(words.data()), 0};
}

}  // namespace

struct DifferenceEncoder::State {
  bool write_payload(const Series& series, SeriesHeader exponent, Appender& out) {
    sample.glance(series);
    // A list is much quicker to decode, but pays for each position without the help of the base's exponent.
    const SeriesSample::Changes changed = sample.changes();
    const bool few = 128 * changed.words <= sample.groups() * kGroupWords ||
                     4 * changed.groups <= sample.groups() ||
                     (sample.groups() == series.groups() && 8 * changed.words <= series.count());
    if (few) {
      if (const auto count = find_changes(series)) return write_changes(series, *count, exponent, out);
    }
    if (series.count() > kMaxStoredWords && sample.estimate(exponent) > out.left() + out.left() / 32)
      return false;
    return out.append_value(kEveryWord) && write_series(series, exponent, out);
  }

  // Fills `gaps` and the changed words, unless over a third have changed.
  std::optional<uint32_t> find_changes(const Series& series) {
    constexpr size_t kStretch = 4096;
    const size_t most = series.count() / 3;
    const size_t room = most + std::min(kStretch, series.count());
    const Grid grid = series.grid;
    const DifferenceKernels& kernels = best_difference_kernels(grid.width);
    uint32_t* found = gaps.reserve(room);
    std::byte* new_words = changed_values.reserve(room * grid.width);
    std::byte* old_words = changed_base.reserve(room * grid.width);
    size_t count = 0;
    size_t next = 0;
    for (size_t first = 0; first < series.count();) {
      const size_t length = std::min(kStretch, grid.cols - first % grid.cols);
      const std::byte* values = series.at(series.values, first);
      const std::byte* base = series.at(series.base, first);
      const size_t end =
          count + kernels.find_changes(values, base, length, series.lookahead(1), found + count);
      if (end > most) return std::nullopt;
      with_word(grid.width, [&]<typename Word>(Word) {
        for (size_t i = count; i < end; ++i) {
          store(new_words + i * sizeof(Word), load<Word>(values + found[i] * sizeof(Word)));
          store(old_words + i * sizeof(Word), load<Word>(base + found[i] * sizeof(Word)));
          const size_t position = first + found[i];
          found[i] = position - next;
          next = position + 1;
        }
      });
      count = end;
      first += length;
    }
    return count;
  }

  bool write_changes(const Series& series, uint32_t count, SeriesHeader exponent, Appender& out) {
    std::fill_n(zeros.reserve(count), count, 0);
    const Series changes{{1, count, series.grid.width}, as_row(changed_values), as_row(changed_base)};
    // In a list, the halves of 8-byte values no longer alternate.
    return out.append_value(count) && write_series({{1, count, 4}, as_row(gaps), as_row(zeros)}, {}, out) &&
           write_series(changes, exponent.paired == 1 ? SeriesHeader{} : exponent, out);
  }

  bool write_series(const Series& series, SeriesHeader exponent, Appender& out) {
    if (series.count() <= kMaxStoredWords) {
      const size_t width = series.grid.width;
      for (size_t i = 0; i < series.count(); ++i) {
        const uint64_t difference =
            load_word(series.at(series.values, i), width) - load_word(series.at(series.base, i), width);
        if (!out.append(std::as_bytes(std::span(&difference, 1)).first(width))) return false;
      }
      return true;
    }
    sample.study(series);
    if (sample.estimate(exponent) > out.left() + out.left() / 128) return false;
    SeriesModel model = sample.model();
    make_table(model, series.grid.width);
    std::byte* const header = out.memory().data();
    if (!out.keep(sizeof(SeriesHeader)) || !write_tables(model, out)) return false;
    std::byte* const spares = out.memory().data();
    const size_t lanes = lanes_in_group(series.grid.width);
    if (!out.keep(4 * lanes)) return false;

    const size_t room = series.groups() * kGroupWords + kOverrun;
    uint16_t* const coded_end = coded.reserve(room) + room;
    SeriesWriter writer{{}, coded_end, out.memory().data(), series.lookahead(-1)};
    if (!encode_groups(series, model.header, writer, out)) return false;
    model.header.coded_words = coded_end - writer.coded;
    model.header.raw_words = (writer.raw - spares) / 4 - lanes;
    store(header, model.header);
    for (size_t lane = 0; lane < lanes; ++lane)
      store(spares + 4 * lane, writer.state.spare[lane] | 1U << writer.state.held[lane]);
    return out.append(std::as_bytes(std::span(writer.coded, coded_end))) &&
           out.append_value(writer.state.ans);
  }

  void make_table(const SeriesModel& model, uint32_t width) {
    for (size_t context = 0; context < model.header.contexts; ++context) {
      const SymbolCodes& codes = model.codes[context];
      uint32_t* entries = &table[context * kContextBins];
      if (!for_each_symbol(codes, model.header, width, [&](uint32_t symbol, SymbolEntry entry) {
            entries[symbol] = EncodeEntry::of(entry).word;
          })) {
        fail("cannot encode a difference: its table is invalid, which is a bug in tidemill");
      }
      for (uint32_t symbol = 0; symbol < kDifferenceSymbols; ++symbol) {
        if (codes[symbol] == 0) entries[symbol] = entries[kDifferenceSymbols + symbol % 2];
      }
    }
  }

  // The raw stream goes straight into the chunk.
  bool encode_groups(const Series& series, SeriesHeader header, SeriesWriter& writer, Appender& out) const {
    const DifferenceKernels& kernels = best_difference_kernels(series.grid.width);
    GroupBytes values;
    GroupBytes base;
    for (size_t group = series.groups(); group > 0;) {
      const size_t fitting =
          (std::max(out.memory().size(), kOverrun) - kOverrun) / kGroupWords / series.grid.width;
      if (fitting == 0) return false;
      if (const size_t whole = std::min(series.groups_up_to(group - 1), fitting); whole > 0) {
        group -= whole;
        kernels.encode(series.at(series.values, group * kGroupWords),
                       series.at(series.base, group * kGroupWords), whole, header, table.data(), writer);
      } else {
        --group;
        series.gather(series.values, group, values.data());
        series.gather(series.base, group, base.data());
        kernels.encode(values.data(), base.data(), 1, header, table.data(), writer);
      }
      if (!out.keep(writer.raw - out.memory().data())) return false;
    }
    return true;
  }

  SeriesSample sample;
  std::array<uint32_t, size_t{kMaxContexts} * kContextBins> table{};
  Scratch<uint16_t> coded;
  // For each changed word, the number of unchanged ones since the last.
  Scratch<uint32_t> gaps;
  Scratch<uint32_t> zeros;
  Scratch<std::byte> changed_values;
  Scratch<std::byte> changed_base;
};

DifferenceEncoder::DifferenceEncoder() : state_(std::make_unique<State>()) {}

DifferenceEncoder::~DifferenceEncoder() = default;

size_t DifferenceEncoder::estimate(ChunkShape shape, TileBytes values, TileBytes base) {
  const Grid grid = grid_of(shape);
  state_->sample.glance(series_of(grid, values, base));
  return kChunkHeaderBytes + state_->sample.estimate(exponent_of(grid, float_layout(shape.dtype)));
}

std::optional<size_t> DifferenceEncoder::encode(ChunkShape shape, TileBytes values, TileBytes base,
                                                size_t limit, Bytes out) {
  const Grid grid = grid_of(shape);
  const size_t room = grid.bytes() + kMaxChunkOverhead;
  if (out.size() < room) fail("encoding {} bytes needs room for {}, not {}", grid.bytes(), room, out.size());
  if (limit <= kChunkHeaderBytes) return std::nullopt;
  const size_t most = std::min(limit - 1, room);
  Appender payload(out.first(room).subspan(kChunkHeaderBytes), most - kChunkHeaderBytes);
  if (!state_->write_payload(series_of(grid, values, base), exponent_of(grid, float_layout(shape.dtype)),
                             payload)) {
    return std::nullopt;
  }
  const size_t size = most - payload.left();
  seal(out.first(size), Method::kDifference, content_checksum(shape, values.data, values.stride) << 8);
  return size;
}

}  // namespace tidemill::codec
