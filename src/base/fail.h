// Throws an error with a formatted message: the operation, the thing, expected and found, and the cure.
#pragma once

#include <fmt/format.h>

#include <utility>

#include "tidemill/error.h"

namespace tidemill {

template <typename E = Error, typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw E(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace tidemill
