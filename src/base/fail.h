// Formats text, and throws an error with it: the operation, the thing, expected and found, and the cure.
#pragma once

#include <fmt/format.h>

#include <string>
#include <utility>

#include "tidemill/error.h"

namespace tidemill {

// Out of line, so that fmt's machinery is compiled once instead of in every file.
std::string format_arguments(fmt::string_view format, fmt::format_args arguments);

template <typename... Args>
std::string formatted(fmt::format_string<Args...> format, Args&&... args) {
  return format_arguments(format, fmt::make_format_args(args...));
}

template <typename E = Error, typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw E(format_arguments(format, fmt::make_format_args(args...)));
}

}  // namespace tidemill
