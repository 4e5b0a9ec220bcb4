#include "base/fail.h"
#include "codec/difference_series.h"
#include "codec/elements.h"
#include "codec/envelope.h"

namespace tidemill::codec {
namespace {

// Takes a payload apart. Throws if it is malformed in a way that no base could explain.
class Parser {
 public:
  explicit Parser(ConstBytes chunk) : chunk_(chunk), rest_(chunk.subspan(kChunkHeaderBytes)) {}

  void expect(bool condition) const {
    if (!condition) require(Verdict::kMalformed, chunk_);
  }
  void expect_end() const { expect(rest_.empty()); }

  ConstBytes take(uint64_t size) {
    expect(size <= rest_.size());
    return std::exchange(rest_, rest_.subspan(size)).first(size);
  }

  template <typename T>
  T take_value() {
    return load<T>(take(sizeof(T)).data());
  }

 private:
  ConstBytes chunk_;
  ConstBytes rest_;
};

// A series of one row, which is decoded over its base.
Series over(const std::byte* words, uint32_t count, uint32_t width) {
  return {{1, count, width}, {words, 0}, {words, 0}};
}

}  // namespace

// `data` is always the memory of the series' values. A step returns false if the base may be to blame.
struct DifferenceDecoder::State {
  bool read_payload(Parser& parser, const Series& series, std::byte* data) {
    const auto changes = parser.take_value<uint32_t>();
    const bool read = changes == kEveryWord ? read_series(parser, series, data)
                                            : read_changes(parser, changes, series, data);
    parser.expect_end();
    return read;
  }

  bool read_changes(Parser& parser, uint32_t count, const Series& series, std::byte* data) {
    const Grid grid = series.grid;
    parser.expect(count <= series.count());
    uint32_t* places = positions.reserve(count);
    std::fill_n(places, count, 0);
    auto* gaps = reinterpret_cast<std::byte*>(places);
    parser.expect(read_series(parser, over(gaps, count, 4), gaps));
    for (uint64_t i = 0, next = 0; i < count; ++i, ++next) {
      next += places[i];
      parser.expect(next < series.count());
      places[i] = next;
    }

    if (series.base.data != data)
      copy_rows({series.base.data, grid.row_bytes(), grid.rows, series.base.stride}, data,
                series.values.stride);
    std::byte* words = changed.reserve(size_t{count} * grid.width);
    return with_word(grid.width, [&]<typename Word>(Word) {
      const auto home = [&](size_t i) { return data + series.offset(series.values.stride, places[i]); };
      for (size_t i = 0; i < count; ++i) store(words + i * sizeof(Word), load<Word>(home(i)));
      if (!read_series(parser, over(words, count, grid.width), words)) return false;
      for (size_t i = 0; i < count; ++i) store(home(i), load<Word>(words + i * sizeof(Word)));
      return true;
    });
  }

  bool read_series(Parser& parser, const Series& series, std::byte* data) {
    const Grid grid = series.grid;
    if (series.count() <= kMaxStoredWords) {
      for (size_t i = 0; i < series.count(); ++i) {
        const uint64_t word = load_word(series.at(series.base, i), grid.width) +
                              load_word(parser.take(grid.width).data(), grid.width);
        std::memcpy(data + series.offset(series.values.stride, i), &word, grid.width);
      }
      return true;
    }
    const auto header = parser.take_value<SeriesHeader>();
    parser.expect(header.suits(grid.width));
    read_tables(parser, header, grid.width);
    CoderState state;
    for (size_t lane = 0; lane < lanes_in_group(grid.width); ++lane) {
      const auto marked = parser.take_value<uint32_t>();
      parser.expect(marked != 0);
      state.held[lane] = std::bit_width(marked) - 1;
      state.spare[lane] = marked - std::bit_floor(marked);
    }
    const ConstBytes raw = parser.take(4 * uint64_t{header.raw_words});
    const ConstBytes coded = parser.take(2 * uint64_t{header.coded_words});
    state.ans = parser.take_value<decltype(state.ans)>();
    for (const uint32_t ans : state.ans) parser.expect(ans >= kLowestState && ans >> 31 == 0);

    SeriesReader reader{state,      coded.data(),       coded.data() + coded.size(), raw.data() + raw.size(),
                        raw.data(), series.lookahead(1)};
    return decode_groups(series, header, reader, data) && reader.coded == reader.coded_end &&
           reader.raw == reader.raw_end && reader.state == CoderState();
  }

  void read_tables(Parser& parser, SeriesHeader header, uint32_t width) {
    uint32_t* next = table.reserve(size_t{header.contexts} * header.units());
    for (size_t context = 0; context < header.contexts; ++context) {
      const size_t first = parser.take_value<uint8_t>();
      const ConstBytes stored = parser.take(parser.take_value<uint8_t>());
      SymbolCodes codes{};
      parser.expect(first + stored.size() <= codes.size());
      std::memcpy(codes.data() + first, stored.data(), stored.size());
      parser.expect(for_each_symbol(codes, header, width, [&](uint32_t /*symbol*/, SymbolEntry entry) {
        next = std::fill_n(next, entry.frequency() >> header.coarseness, entry.word);
      }));
    }
  }

  bool decode_groups(const Series& series, SeriesHeader header, SeriesReader& reader, std::byte* data) const {
    const DifferenceKernels& kernels = best_difference_kernels(series.grid.width);
    GroupBytes words;
    for (size_t group = 0; group < series.groups();) {
      if (const size_t whole = series.groups_from(group); whole > 0) {
        std::byte* to = data + series.offset(series.values.stride, group * kGroupWords);
        if (!kernels.decode(to, series.at(series.base, group * kGroupWords), whole, header, table.data(),
                            reader))
          return false;
        group += whole;
      } else {
        series.gather(series.base, group, words.data());
        if (!kernels.decode(words.data(), words.data(), 1, header, table.data(), reader)) return false;
        series.for_each_part(series.values.stride, group++,
                             [&](size_t in_tile, size_t in_group, size_t bytes) {
                               std::memcpy(data + in_tile, &words[in_group], bytes);
                             });
      }
    }
    return true;
  }

  Scratch<uint32_t> table;
  Scratch<uint32_t> positions;
  Scratch<std::byte> changed;
};

bool is_difference(ConstBytes chunk) {
  return method_of(chunk) == Method::kDifference;
}

DifferenceDecoder::DifferenceDecoder() : state_(std::make_unique<State>()) {}

DifferenceDecoder::~DifferenceDecoder() = default;

bool DifferenceDecoder::try_decode(ConstBytes chunk, ChunkShape shape, TileBytes base, std::byte* data,
                                   size_t stride) {
  const bool known = is_difference(chunk);
  if (checksum(chunk.subspan(8)) != chunk_checksum(chunk)) require(Verdict::kStoredMismatch, chunk);
  if (!known) fail("a chunk of method {} is not a difference", static_cast<int>(method_of(chunk)));
  Parser parser(chunk);
  return state_->read_payload(parser, series_of(grid_of(shape), {data, stride}, base), data) &&
         content_checksum(shape, data, stride) == content_checksum(chunk);
}

void DifferenceDecoder::decode(ConstBytes chunk, ChunkShape shape, TileBytes base, std::byte* data,
                               size_t stride) {
  if (!try_decode(chunk, shape, base, data, stride)) require(Verdict::kOriginalMismatch, chunk);
}

}  // namespace tidemill::codec
