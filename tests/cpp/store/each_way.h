// A fixture that runs a test with each way to commit, and lets a second process act in the middle of a call.
#pragma once

#include <array>

#include "support/saved_state.h"

namespace tidemill::testing {

enum class Way { kByRename, kOnObjectStore, kOnBareMount, kForTrainer };
inline constexpr std::array kWays = {Way::kByRename, Way::kOnObjectStore, Way::kOnBareMount,
                                     Way::kForTrainer};

class EachWay : public ::testing::TestWithParam<Way> {
 protected:
  static std::unique_ptr<Saves> open(std::shared_ptr<MemoryStorage> storage = nullptr) {
    using Kind = MemoryStorage::Kind;
    const Kind kind = GetParam() == Way::kOnObjectStore ? Kind::kObjectStore
                      : GetParam() == Way::kOnBareMount ? Kind::kBareMount
                                                        : Kind::kFileSystem;
    if (!storage) storage = std::make_shared<MemoryStorage>(kind);
    auto run = std::make_unique<Saves>(std::move(storage), store::keep_newest(1));
    if (GetParam() == Way::kForTrainer) run->as_trainer();
    return run;
  }
};

// Runs an action before one of a storage's operations, counted from 0.
class Interruption {
 public:
  Interruption(MemoryStorage& storage, int at, std::function<void()> action) : storage_(storage) {
    storage.before = [this, at, action = std::move(action)](std::string_view) {
      if (seen_++ != at) return;
      action();
      happened_ = true;
    };
  }
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption() { storage_.before = nullptr; }

  bool happened() const { return happened_; }

 private:
  MemoryStorage& storage_;
  std::atomic<int> seen_ = 0;
  std::atomic<bool> happened_ = false;
};

}  // namespace tidemill::testing
