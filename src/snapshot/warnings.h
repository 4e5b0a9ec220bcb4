// Where the C++ API's warnings go when the caller names no other place.
#pragma once

#include <cstdio>
#include <string>
#include <vector>

namespace tidemill::snapshot {

inline void print_warnings(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) std::fprintf(stderr, "tidemill: %s\n", warning.c_str());
}

}  // namespace tidemill::snapshot
