// What a folder holds after any history of saves, and what it costs to store and to read.
#include "rewrite/history.h"

#include <gtest/gtest.h>

#include <barrier>
#include <thread>

#include "rewrite/copy_whole.h"

namespace tidemill::testing {
namespace {

// The rules of docs/checkpointing.md, with no bases and no storage.
class Model {
 public:
  void save(Stored saved, double metric, Policy policy) {
    metrics_[saved.version] = metric;
    std::erase_if(stored, [&](const Stored& each) { return each.step == saved.step; });
    stored.push_back(saved);
    std::vector<Stored> best = stored;
    std::ranges::stable_sort(best, {}, [&](const Stored& each) { return metrics_[each.version]; });
    best.resize(std::min(best.size(), policy.best));
    size_t whole = 0;
    size_t thinned = 0;
    for (size_t i = stored.size(); i-- > 0;) {
      Stored& each = stored[i];
      if (whole < policy.keep) {
        ++(each.thinned ? thinned : whole);
      } else if (policy.keep > 0 && (policy.every == 0 || each.step % policy.every != 0) &&
                 std::ranges::count(best, each) == 0) {
        each.thinned = true;
        if (thinned++ >= policy.weights) stored.erase(stored.begin() + int64_t(i));
      }
    }
  }

  std::vector<Stored> stored;

 private:
  std::map<int64_t, double> metrics_;
};

TEST(Histories, LeaveWhatTheModelSays) {
  size_t with_a_base = 0;
  for (unsigned seed = 0; seed < 16; ++seed) {
    std::mt19937 random(seed);
    const auto storage = std::make_shared<MemoryStorage>(seed % 2 == 0 ? MemoryStorage::Kind::kFileSystem
                                                                       : MemoryStorage::Kind::kObjectStore);
    Policy policy;
    std::unique_ptr<History> run;
    Model model;
    int64_t step = 0;
    for (int64_t version = 0; version < 20; ++version) {
      if (!run || random() % 8 == 0) {
        policy = {random() % 6, int64_t(random() % 2 * (2 + random() % 4)), random() % 3, random() % 2 * 3,
                  random() % 5 > 0};
        run = std::make_unique<History>(storage, policy);
      }
      step = random() % 5 == 0 ? int64_t(random() % (step + 1)) : step + 1;
      const double metric = random() % 10;
      run->metric = metric;
      run->commit_and_rewrite(step, version);
      model.save({step, version}, metric, policy);
      ASSERT_EQ(run->all(), model.stored) << "seed " << seed << ", version " << version;
      ASSERT_EQ(run->folder->take_warnings(), std::vector<std::string>());
      run->expect_tidy();
      for (const store::Checkpoint& each : run->folder->list())
        with_a_base += run->manifest(each.path).base ? 1 : 0;
    }
  }
  EXPECT_GT(with_a_base, 300);
}

TEST(Histories, StayReadableWhenSavesOvertakeTheRewriting) {
  for (unsigned seed = 0; seed < 4; ++seed) {
    std::mt19937 random(seed);
    const Policy policy{2 + seed, 5, 0, seed % 2 * 3};
    History run(std::make_shared<MemoryStorage>(), policy);
    Model model;
    for (int64_t step = 0; step < 30; ++step) {
      run.commit(step, step);
      model.save({step, step}, 0, policy);
      if (random() % 2 == 0) run.rewriter->wait_for(random() % 20 * 1e-4);
    }
    run.settle();
    run.commit_and_rewrite(30, 30);
    model.save({30, 30}, 0, policy);
    EXPECT_EQ(run.all(), model.stored) << "seed " << seed;
    EXPECT_EQ(run.folder->take_warnings(), std::vector<std::string>());
    run.expect_tidy();
  }
}

// For each tile of a tensor, how many chunks of that form a restore passes.
std::vector<int> passed(const History& run, const std::string& path, const std::string& name,
                        store::ChunkForm form) {
  const auto reader = store::Reader::open_folder(run.storage, path);
  const store::TensorPieces tensor = reader->find(name, 0);
  const auto layers = reader->layers(0, reader->entry_of(tensor, tensor.pieces[0]));
  std::vector<int> counts(layers[0].entry->chunks.size());
  for (size_t tile = 0; tile < counts.size(); ++tile) {
    for (const store::Layer& layer : layers) {
      if (layer.entry->chunks[tile].form == store::ChunkForm::kOwn) break;
      counts[tile] += layer.entry->chunks[tile].form == form ? 1 : 0;
    }
  }
  return counts;
}

TEST(Chains, AreOutOfStepSoThatNoCheckpointFollowsTheLongestEverywhere) {
  History run(std::make_shared<MemoryStorage>(), {});
  run.rows = 12288;  // Three tiles.
  for (int64_t step = 0; step < 5; ++step) run.commit_and_rewrite(step, step);
  EXPECT_EQ(passed(run, "run/000001-step-0", "weights", store::ChunkForm::kDifference),
            (std::vector{2, 1, 0}));
  EXPECT_EQ(passed(run, "run/000002-step-1", "weights", store::ChunkForm::kDifference),
            (std::vector{1, 0, 2}));
  EXPECT_EQ(read_checked(run.storage, "run/000002-step-1", run.rows).version, 1);
}

TEST(Chains, StoreAnUnchangedTensorOnceIn33) {
  History run(std::make_shared<MemoryStorage>(), {});
  for (int64_t step = 0; step < 38; ++step) run.commit_and_rewrite(step, step);
  const std::vector<store::Checkpoint> listed = run.folder->list();
  for (int i = 0; i < 38; ++i) {
    EXPECT_EQ(passed(run, listed[i].path, "frozen", store::ChunkForm::kSame)[0],
              i <= 32 ? 32 - i : std::max(36 - i, 0));
    EXPECT_LE(passed(run, listed[i].path, "weights", store::ChunkForm::kDifference)[0], 2);
    EXPECT_EQ(passed(run, listed[i].path, "moments", store::ChunkForm::kDifference)[0], 0);
  }
  run.storage->descriptors = 2;
  EXPECT_EQ(read_checked(run.storage, listed[0].path).version, 0);
}

TEST(Chains, AreNotMadeWhereTheySaveNothing) {
  History run(std::make_shared<MemoryStorage>(), {});
  for (int64_t step = 0; step < 4; ++step) {
    run.save(step);
    run.settle();
  }
  for (const store::Checkpoint& each : run.folder->list()) EXPECT_EQ(run.manifest(each.path).token, "");
  run.expect_tidy();
}

TEST(Bases, AreKnownByIdentityAndNamedWhenMissing) {
  History run(std::make_shared<MemoryStorage>(), {});
  const std::string first = run.commit_and_rewrite(1, 1);
  const std::string second = run.commit_and_rewrite(2, 2);
  const std::string third = run.commit_and_rewrite(3, 3);
  rewrite::copy_whole(*store::Reader::open_folder(run.storage, first), *run.storage, "elsewhere/whole");
  run.storage->rename(second, "run/renamed");
  run.storage->rename(third, second);
  EXPECT_EQ(read_checked(run.storage, first).version, 1);

  run.storage->rename("run/renamed", "gone");
  EXPECT_EQ(read_checked(run.storage, "elsewhere/whole").version, 1);
  try {
    read_checked(run.storage, first);
    FAIL();
  } catch (const CorruptionError& error) {
    EXPECT_NE(std::string(error.what()).find("needs the checkpoint 000002-step-2"), std::string::npos);
  }
}

TEST(Bases, StayForAWriterThatCannotRewrite) {
  History run(std::make_shared<MemoryStorage>(), {});
  for (int64_t step = 0; step < 3; ++step) run.commit_and_rewrite(step, step);
  Saves plain(run.storage, either(store::keep_newest(1), store::keep_every(100)));
  plain.save(3);
  EXPECT_EQ(plain.folder->steps(), (std::vector<int64_t>{0, 1, 3}));
  EXPECT_EQ(read_checked(run.storage, "run/000001-step-0").version, 0);
}

TEST(Pauses, HoldTheRewritingWhileASaveIsWritten) {
  History run(std::make_shared<MemoryStorage>(), {});
  const std::string first = run.commit(1, 1);
  run.commit(2, 2);
  std::shared_ptr<void> pause = run.rewriter->pause();
  run.commit(3, 3);
  Gate gate(*run.storage, "finish");
  Drifting state(4);
  const auto save = run.start(4, snapshot::lazy_request(state.tensors()));
  pause = nullptr;
  std::this_thread::sleep_for(std::chrono::milliseconds(30));
  EXPECT_EQ(run.storage->list(first).size(), 2);
  gate.open();
  save->wait();
  run.settle();
  EXPECT_TRUE(run.manifest(first).base);
}

class Threads : public store::Group {
 public:
  struct Table {
    std::barrier<> barrier{2};
    std::array<std::string, 2> messages;
  };
  Threads(Table& table, size_t rank) : table_(table), rank_(rank) {}

  size_t rank() const override { return rank_; }
  std::vector<std::string> gather(const std::string& message) override {
    table_.messages[rank_] = message;
    table_.barrier.arrive_and_wait();
    std::vector<std::string> all(table_.messages.begin(), table_.messages.end());
    table_.barrier.arrive_and_wait();
    return all;
  }
  std::string broadcast(const std::string& message) override { return gather(message)[0]; }

 private:
  Table& table_;
  size_t rank_;
};

struct TwoRanks {
  explicit TwoRanks(Policy policy, double timeout = 60)
      : first(storage, policy, 0, timeout), second(storage, policy, 1, timeout) {}

  std::string commit(int64_t step) {
    const std::jthread other([&] { second.commit(step, 100 + step, std::make_shared<Threads>(table, 1)); });
    return first.commit(step, step, std::make_shared<Threads>(table, 0));
  }

  std::shared_ptr<MemoryStorage> storage = std::make_shared<MemoryStorage>();
  Threads::Table table;
  History first;
  History second;
};

TEST(Ranks, EachRewriteTheirOwnFile) {
  TwoRanks ranks({.keep = 3, .weights = 2});
  for (int64_t step = 0; step < 7; ++step) ranks.commit(step);
  ranks.second.settle();
  ranks.first.settle();
  EXPECT_EQ(ranks.first.all(), (std::vector<Stored>{{2, 2, true}, {3, 3, true}, {4, 4}, {5, 5}, {6, 6}}));
  for (const store::Checkpoint& each : ranks.first.folder->list()) {
    EXPECT_EQ(read_checked(ranks.storage, each.path, 16, 1).version, 100 + each.step);
    EXPECT_EQ(ranks.first.manifest(each.path).base.has_value(), each.step < 5);
  }
  EXPECT_EQ(ranks.first.folder->take_warnings(), std::vector<std::string>());
  ranks.first.expect_tidy(2);

  History alone(ranks.storage, {.keep = 1, .weights = 3});
  alone.commit_and_rewrite(7, 7);
  EXPECT_EQ(read_checked(ranks.storage, "run/000005-step-4", 16, 1), (Stored{4, 104, true}));
}

TEST(Ranks, LeaveACheckpointAsItWasIfOneOfThemStopsOrMeetsDamage) {
  TwoRanks ranks({}, 0.05);
  const std::string first = ranks.commit(0);
  ranks.commit(1);
  ranks.storage->contents(first + "/rank-1.tide")[2000] ^= 1;
  ranks.commit(2);
  ranks.second.settle();
  ranks.first.settle();
  EXPECT_EQ(ranks.first.manifest(first).token, "");

  ranks.second.rewriter->stop();
  ranks.first.folder->take_warnings();
  ranks.commit(3);
  ranks.first.settle();
  EXPECT_NE(ranks.first.folder->take_warnings().back().find("rank 1 has not done its part"),
            std::string::npos);
  EXPECT_EQ(ranks.first.manifest("run/000002-step-1").token, "");
  EXPECT_EQ(ranks.storage->list("run/000002-step-1").size(), 3);
}

}  // namespace
}  // namespace tidemill::testing
