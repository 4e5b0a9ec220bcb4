// Each index starts with the names of the features that a reader must know, so that an older release refuses
// a newer form by name instead of misreading it. docs/format.md says what each one adds.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <set>

#include "store/wire.h"

namespace tidemill::store {

inline constexpr std::string_view kDifferencesFeature = "differences";
inline constexpr std::string_view kMetricFeature = "metric";
inline constexpr std::string_view kRewrittenFeature = "rewritten";
inline constexpr std::string_view kThinnedFeature = "thinned";

// Of the constants above.
using Features = std::set<std::string_view>;

inline void write_features(WireWriter& out, const Features& features) {
  out.number(features.size());
  for (const std::string_view feature : features) out.text(feature);
}

inline Features read_features(WireReader& in, std::initializer_list<std::string_view> known) {
  Features features;
  for (size_t left = in.count(1); left > 0; --left) {
    const std::string_view name = in.text();
    const auto* found = std::ranges::find(known, name);
    if (found == known.end()) {
      fail("it needs the feature \"{}\", which this release lacks; upgrade tidemill", name.substr(0, 80));
    }
    features.insert(*found);
  }
  return features;
}

}  // namespace tidemill::store
