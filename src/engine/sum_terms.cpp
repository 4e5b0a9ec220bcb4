#include "engine/sum_terms.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "base/fail.h"

namespace tidemill::engine {
namespace {

// The partial sums stay in the first-level cache.
constexpr size_t kRunElements = 2048;

float widen(float value) {
  return value;
}

float widen(uint16_t value) {
  return std::bit_cast<float>(uint32_t{value} << 16);
}

void store(float value, float& to) {
  to = value;
}

void store(float value, uint16_t& to) {
  const auto bits = std::bit_cast<uint32_t>(value);
  to = std::isnan(value) ? 0x7FC0 : static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

template <typename Element>
void sum_as(Bytes sum, std::span<const ConstBytes> terms) {
  const size_t elements = sum.size() / sizeof(Element);
  std::array<float, kRunElements> partial{};
  for (size_t first = 0; first < elements; first += kRunElements) {
    const size_t count = std::min(kRunElements, elements - first);
    std::fill_n(partial.begin(), count, 0.0F);
    for (const ConstBytes term : terms) {
      const Element* from = reinterpret_cast<const Element*>(term.data()) + first;
      for (size_t i = 0; i < count; ++i) partial[i] += widen(from[i]);
    }
    Element* to = reinterpret_cast<Element*>(sum.data()) + first;
    for (size_t i = 0; i < count; ++i) store(partial[i], to[i]);
  }
}

}  // namespace

void sum_terms(Bytes sum, std::span<const ConstBytes> terms, bool bfloat16) {
  for (const ConstBytes term : terms) {
    if (term.size() != sum.size()) fail("cannot add {} bytes to a sum of {}", term.size(), sum.size());
  }
  bfloat16 ? sum_as<uint16_t>(sum, terms) : sum_as<float>(sum, terms);
}

}  // namespace tidemill::engine
