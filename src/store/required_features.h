// Each index starts with the names of the features that a reader must know, so that a later addition (such
// as differences against an earlier checkpoint) is refused by name instead of misread. None exists yet.
#pragma once

#include "store/wire.h"

namespace tidemill::store {

inline void write_features(WireWriter& out) {
  out.number(0);
}

inline void read_features(WireReader& in) {
  if (in.count(1) > 0) {
    fail("it needs the feature \"{}\", which this release lacks; upgrade tidemill", in.text().substr(0, 80));
  }
}

}  // namespace tidemill::store
