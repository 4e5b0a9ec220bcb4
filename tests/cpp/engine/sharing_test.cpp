#include "engine/sharing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <future>
#include <string>

#include "engine/sum_terms.h"
#include "support/temp_folder.h"
#include "support/tiny_trainer.h"

namespace tidemill::engine {
namespace {

// Threads stand for ranks. Each gives a value, and gets everyone's.
template <typename T>
class Meeting {
 public:
  explicit Meeting(size_t ranks) : given_(ranks) {}

  std::vector<T> each(size_t rank, T mine) {
    const MutexLock lock(mutex_);
    given_[rank] = std::move(mine);
    const size_t round = arrivals_++ / given_.size();
    if (arrivals_ % given_.size() == 0) {
      complete_ = given_;
      ended_.notify_all();
    }
    while (arrivals_ / given_.size() == round) ended_.wait(mutex_);
    return complete_;
  }

 private:
  Mutex mutex_;
  Condition ended_;
  std::vector<T> given_ GUARDED_BY(mutex_);
  std::vector<T> complete_ GUARDED_BY(mutex_);
  size_t arrivals_ GUARDED_BY(mutex_) = 0;
};

struct Wires {
  explicit Wires(size_t ranks) : data(ranks), control(ranks) {}

  Meeting<std::vector<std::byte>> data;
  // Nothing, from a rank that has failed.
  Meeting<std::optional<double>> control;
};

class Rank final : public Collectives {
 public:
  Rank(Wires& wires, size_t rank, size_t ranks, size_t layers, bool streaming, const StateOptions& state)
      : trainer(layers, mode(streaming), rank, state, ranks), wires_(wires), rank_(rank) {
    trainer.collectives = this;
  }

  void gather(const Exchange& exchange) override {
    std::byte* to = exchange.whole.data.get();
    for (const auto& share : swap("gather", exchange.block, exchange.share))
      to = std::ranges::copy(share, to).out;
  }

  void reduce(const Exchange& exchange) override {
    const auto wholes = swap("reduce", exchange.block, exchange.whole);
    const size_t bytes = exchange.share.size;
    std::vector<ConstBytes> terms;
    terms.reserve(wholes.size());
    for (const auto& whole : wholes) terms.push_back(ConstBytes(whole).subspan(rank_ * bytes, bytes));
    sum_terms(exchange.share.bytes(), terms, false);
  }

  bool any(bool mine) override { return total(mine ? 1 : 0) > 0; }

  double total(double mine) override {
    double sum = 0;
    for (const std::optional<double> each : wires_.control.each(rank_, mine)) {
      told_ = !each;
      if (!each) fail("another rank failed");
      sum += *each;
    }
    return sum;
  }

  // Nothing if it failed.
  std::optional<double> step(size_t spilled) {
    told_ = false;
    try {
      return trainer.step(spilled).grad_norm;
    } catch (const Error&) {
      if (!told_) wires_.control.each(rank_, std::nullopt);
      return std::nullopt;
    }
  }

  Trainer trainer;
  std::vector<std::string> calls;
  bool disconnected = false;

 private:
  std::vector<std::vector<std::byte>> swap(const std::string& name, size_t block, const DeviceBytes& mine) {
    if (disconnected) fail("lost contact");
    calls.push_back(name + std::to_string(block));
    return wires_.data.each(rank_, {mine.data.get(), mine.data.get() + mine.size});
  }

  Wires& wires_;
  size_t rank_;
  bool told_ = false;
};

class Job {
 public:
  // The last rank keeps everything on disk.
  Job(size_t size, size_t layers, bool streaming) : wires_(size), layers_(layers) {
    const StateOptions on_disk{.folders = {folder_.path()}, .tiers = std::vector(layers + 1, 4)};
    for (size_t rank = 0; rank < size; ++rank) {
      ranks.emplace_back(wires_, rank, size, layers, streaming, rank + 1 == size ? on_disk : StateOptions());
    }
  }

  // Whether it succeeded. Each rank spills another number of inputs.
  bool step() {
    std::vector<std::future<std::optional<double>>> running;
    running.reserve(ranks.size());
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      running.push_back(std::async(std::launch::async, &Rank::step, &ranks[rank], layers_ > 3 ? rank : 0));
    }
    const std::optional<double> norm = running[0].get();
    for (size_t rank = 1; rank < ranks.size(); ++rank) {
      EXPECT_EQ(running[rank].get(), norm);
      EXPECT_EQ(ranks[rank].calls, ranks[0].calls);
    }
    return norm.has_value();
  }

  void expect_steps(uint64_t steps) const {
    for (const Rank& rank : ranks)
      EXPECT_EQ(rank.trainer.weights(), expected_weights(layers_, steps, ranks.size()));
  }

 private:
  testing::TempFolder folder_;
  Wires wires_;
  size_t layers_;

 public:
  std::deque<Rank> ranks;
};

TEST(Sharing, TheScheduleHoldsUnderRandomDelaysAndPoison) {
  for (const size_t layers : {1, 2, 6}) {
    for (const bool streaming : {false, true}) {
      Job job(streaming ? 2 : 3, layers, streaming);
      for (const std::set<size_t>& kept : {std::set<size_t>{}, {0, layers / 2}, {layers - 1}}) {
        for (Rank& rank : job.ranks) rank.trainer.pipeline->keep_weights(kept);
        ASSERT_TRUE(job.step());
      }
      job.expect_steps(3);
    }
  }
}

TEST(Sharing, ALayersWeightsAreGatheredAheadOfTheGradientBeforeThem) {
  Job job(2, 3, false);
  ASSERT_TRUE(job.step());
  const std::vector<std::string> order = {"gather0", "gather1", "gather2", "gather3", "gather1",
                                          "reduce3", "reduce2", "reduce1", "reduce0"};
  EXPECT_EQ(job.ranks[0].calls, order);
}

TEST(Sharing, ARankThatFailsStillMakesItsCollectivesAndNoRankUpdates) {
  Job job(3, 5, false);
  for (const size_t layer : {4, 2, 0}) {
    job.ranks[layer / 2].trainer.throw_at = layer;
    EXPECT_FALSE(job.step());
    job.ranks[layer / 2].trainer.throw_at = SIZE_MAX;
  }
  ASSERT_TRUE(job.step());
  job.expect_steps(1);
}

TEST(Sharing, NoRankStreamsAnUpdateThatLacksAFailedRanksGradient) {
  Job job(2, 4, true);
  job.ranks[1].trainer.throw_at = 2;
  EXPECT_FALSE(job.step());
  for (const Rank& rank : job.ranks) {
    const Vector weights = rank.trainer.weights();
    for (size_t block = 0; block < 4; ++block) EXPECT_EQ(weights[block], Trainer::first_weight(block));
    EXPECT_EQ(weights[4], expected_weights(4, 1, 2)[4]);
  }
}

TEST(Sharing, LostContactEndsTheStep) {
  Job job(2, 4, false);
  for (Rank& rank : job.ranks) rank.disconnected = true;
  EXPECT_FALSE(job.step());
  for (Rank& rank : job.ranks) rank.disconnected = false;
  ASSERT_TRUE(job.step());
  job.expect_steps(1);
}

TEST(SumTerms, Bfloat16IsSummedInFloat32AndRoundedOnceToEven) {
  // 256 + 1 + 1, which bfloat16 sums would leave at 256; the tie 256 + 1; the tie 256 + 2 + 1; and a NaN.
  const std::array<std::array<uint16_t, 4>, 3> terms = {
      {{0x4380, 0x4380, 0x4380, 0xFFFF}, {0x3F80, 0x3F80, 0x4000, 0}, {0x3F80, 0, 0x3F80, 0}}};
  std::vector<ConstBytes> bytes;
  bytes.reserve(terms.size());
  for (const auto& term : terms) bytes.push_back(std::as_bytes(std::span(term)));
  std::array<uint16_t, 4> sum{};
  sum_terms(std::as_writable_bytes(std::span(sum)), bytes, true);
  EXPECT_EQ(sum, (std::array<uint16_t, 4>{0x4381, 0x4380, 0x4382, 0x7FC0}));
}

}  // namespace
}  // namespace tidemill::engine
