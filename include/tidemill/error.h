// The exceptions that tidemill throws. Nothing in the library aborts the process.
#pragma once

#include <stdexcept>

namespace tidemill {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Stored bytes are proven to be damaged or cut short. Never thrown for a failed read or a newer format.
class CorruptionError : public Error {
 public:
  using Error::Error;
};

}  // namespace tidemill
