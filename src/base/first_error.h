// For work that must all be tried, whatever fails: keeps the first exception. One thread uses it.
#pragma once

#include <exception>

namespace tidemill {

class FirstError {
 public:
  template <typename Work>
  void attempt(const Work& work) noexcept {
    try {
      work();
    } catch (...) {
      if (!error_) error_ = std::current_exception();
    }
  }

  explicit operator bool() const { return static_cast<bool>(error_); }
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::exception_ptr error_;
};

}  // namespace tidemill
