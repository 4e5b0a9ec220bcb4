// Crashes, failures, damage and retention, as seen from a restore.
#include <gtest/gtest.h>

#include "store/each_way.h"

namespace tidemill::testing {
namespace {

using Steps = std::vector<int64_t>;

// It has a step saved twice and a rollback, and with `keep = 1` every commit prunes the only other
// checkpoint.
const Steps kHistory = {100, 200, 200, 400, 150};

class Commit : public EachWay {
 protected:
  // Scripts resume from whatever has a checkpoint's name, before tidemill has had a look.
  static void expect_all_in_sight_whole(const std::shared_ptr<MemoryStorage>& storage) {
    for (const store::Listed& entry : storage->list("run")) {
      if (!entry.name.starts_with("checkpoint-")) continue;
      const std::string path = "run/" + entry.name;
      ASSERT_EQ(storage->list(path).size(), 5) << path;
      EXPECT_EQ(storage->contents(path + "/trainer_state.json"), "state");
      EXPECT_EQ(storage->contents(path + "/templates/a.jinja"), "template");
      const auto reader = store::Reader::open_folder(storage, path);
      State state;
      snapshot::restore(*reader, snapshot::restore_request(state.tensors()));
      EXPECT_EQ(entry.name, "checkpoint-" + std::to_string(state.counter[0]));
    }
  }

  static void expect_nothing_but_step_7(MemoryStorage& storage) {
    for (const store::Listed& entry : storage.list("run")) {
      if (entry.name.ends_with("-7") || !entry.is_folder) continue;
      EXPECT_EQ(entry.name, ".tidemill");
      EXPECT_EQ(storage.list("run/.tidemill").size(), 1);
    }
  }
};
INSTANTIATE_TEST_SUITE_P(EachWay, Commit, ::testing::ValuesIn(kWays));

TEST_P(Commit, SurvivesAPowerCutBeforeEveryOperation) {
  struct Cut {
    std::shared_ptr<MemoryStorage> storage;
    size_t acknowledged;
  };
  std::vector<Cut> cuts;
  std::atomic<size_t> acknowledged = 0;
  const auto opened = open();
  Saves& run = *opened;
  run.storage->before = [&](std::string_view) {
    for (unsigned seed = 0; seed < 4; ++seed) {
      cuts.push_back({run.storage->after_power_cut(seed == 0 ? 0 : cuts.size()), acknowledged});
    }
  };
  for (const int64_t step : kHistory) {
    run.save(step);
    ++acknowledged;
  }
  cuts.push_back({run.storage->after_power_cut(0), acknowledged});
  ASSERT_GT(cuts.size(), 200);

  for (const Cut& cut : cuts) {
    expect_all_in_sight_whole(cut.storage);
    const auto reopened = open(cut.storage);
    Saves& restarted = *reopened;
    const int64_t found = restarted.restore();
    const int64_t last = cut.acknowledged > 0 ? kHistory[cut.acknowledged - 1] : -1;
    const int64_t in_flight = cut.acknowledged < kHistory.size() ? kHistory[cut.acknowledged] : last;
    ASSERT_TRUE(found == last || found == in_flight) << found << " after " << cut.acknowledged << " saves";
    ASSERT_EQ(restarted.folder->take_warnings().size(), 0);
    restarted.save(7);
    ASSERT_EQ(restarted.folder->steps(), Steps{7});
    expect_nothing_but_step_7(*cut.storage);
  }
}

TEST_P(Commit, KeepsTheLastAcknowledgedCheckpointWhenAnyOperationFails) {
  for (const bool keeps_failing : {false, true}) {
    for (int failing = 0, seen = 0; failing <= seen; ++failing) {
      const auto opened = open();
      Saves& run = *opened;
      run.save(1);
      seen = 0;
      run.storage->before = [&](std::string_view) {
        const int number = seen++;
        if (number == failing || (keeps_failing && number > failing)) throw Error("no space left");
      };
      bool saved = true;
      try {
        run.save(2);
      } catch (const Error& error) {
        EXPECT_STREQ(error.what(), "no space left");
        saved = false;
      }
      run.storage->before = nullptr;
      const int64_t found = open(run.storage->after_power_cut(0))->restore();
      ASSERT_TRUE(found == 2 || (found == 1 && !saved)) << "operation " << failing;
      run.save(3);
      ASSERT_EQ(run.folder->steps(), Steps{3});
    }
  }
}

TEST(Damage, EveryFlippedByteAndEveryTruncationIsNoticed) {
  Saves run;
  run.save(1);
  const std::string path = run.save(2);
  for (const std::string name : {"/manifest.tide", "/rank-0.tide"}) {
    std::string& bytes = run.storage->contents(path + name);
    const std::string good = bytes;
    for (size_t at = 0; at < good.size(); ++at) {
      bytes[at] = static_cast<char>(bytes[at] ^ (1 << at % 8));
      ASSERT_EQ(run.restore(), 1) << name << " flipped at " << at;
      bytes = good.substr(0, at);
      ASSERT_EQ(run.restore(), 1) << name << " cut at " << at;
      bytes = good;
    }
  }
  EXPECT_EQ(run.restore(), 2);
}

TEST(Damage, AFileFromAnotherCheckpointIsNoticed) {
  Saves run;
  const std::string first = run.save(1);
  run.storage->contents(run.save(2) + "/rank-0.tide") = run.storage->contents(first + "/rank-0.tide");
  EXPECT_EQ(run.restore(), 1);
}

TEST(Damage, IsAnErrorWhenNothingGoodIsLeft) {
  Saves run;
  EXPECT_EQ(run.restore(), -1);
  run.storage->remove_file(run.save(1) + "/manifest.tide");
  EXPECT_THROW(run.restore(), CorruptionError);
}

TEST(Damage, IsNotWhatAFailedReadMeans) {
  Saves run;
  run.save(1);
  run.save(2);
  run.storage->before = [](std::string_view operation) {
    if (operation == "read") throw Error("input/output error");
  };
  EXPECT_THROW(run.restore(), Error);
  EXPECT_EQ(run.folder->steps(), (Steps{1, 2}));
}

TEST(Retention, GoesByCommitOrderAndKeepsMilestones) {
  Saves run(std::make_shared<MemoryStorage>(), store::either(store::keep_newest(2), store::keep_every(100)));
  for (const int64_t step : {50, 100, 150, 200, 250, 100, 130, 140}) run.save(step);
  EXPECT_EQ(run.folder->steps(), (Steps{200, 100, 130, 140}));
  EXPECT_EQ(run.folder->list().size(), 4);
}

TEST(Retention, GivesOnePlaceToTheLastBestThatIsStored) {
  for (const auto& [count, left] :
       {std::pair{1, Steps{2, 5}}, {2, {2, 5}}, {3, {2, 4, 5}}, {4, {2, 3, 4, 5}}}) {
    Saves run;
    for (const int64_t step : {1, 2, 3, 4}) run.save(step);
    run.retention = store::keep_newest(count, {1, 2, 99});
    run.save(5);
    EXPECT_EQ(run.folder->steps(), left);
    run.retention = store::keep_newest(2, {2, 6});
    run.save(6);
    EXPECT_EQ(run.folder->steps(), (Steps{5, 6}));
  }
}

TEST(Retention, NeverCountsADamagedCheckpointEvenAfterARestart) {
  Saves run(std::make_shared<MemoryStorage>(), store::keep_newest(3));
  run.save(1);
  run.storage->contents(run.save(2) + "/rank-0.tide")[40] ^= 1;
  ASSERT_EQ(run.restore(), 1);
  run.save(3);

  Saves restarted(run.storage->after_power_cut(0), store::keep_newest(3));
  restarted.storage->contents(restarted.save(4) + "/rank-0.tide").pop_back();
  EXPECT_EQ(restarted.folder->steps(), (Steps{1, 3, 4}));
  restarted.save(5);
  EXPECT_EQ(restarted.folder->steps().front(), 1);
  restarted.save(6);
  EXPECT_EQ(restarted.folder->list().front().step, 3);
}

TEST(Retention, LeavesWhatIsNotOursAndWhatItCouldNotRead) {
  Saves run(std::make_shared<MemoryStorage>(), store::keep_newest(1));
  const std::string annotated = run.save(1);
  store::write_whole(*run.storage, annotated + "/notes.txt", "mine");
  run.storage->make_folder("run/step-5");
  store::write_whole(*run.storage, "run/step-5/manifest.tide", "mine too");
  run.folder->note_unreadable(run.save(2));
  run.save(3);
  run.save(4);
  EXPECT_EQ(run.folder->steps(), (Steps{2, 4}));
  EXPECT_EQ(run.storage->list(annotated).size(), 1);
  EXPECT_EQ(run.storage->contents(annotated + "/notes.txt"), "mine");
  EXPECT_EQ(run.storage->contents("run/step-5/manifest.tide"), "mine too");
}

TEST(Save, RunsItsTasksBeforeItEndsAndTellsThemTheOutcome) {
  Saves run;
  State state;
  Gate gate(*run.storage, "create");
  std::vector<bool> told;
  const auto good = run.start(1, snapshot::lazy_request(state.tensors()));
  const auto bad = run.snapshotter.save_failure("no", store::file_sink(run.storage, "file"));
  bad->then([&](bool durable) { told.push_back(durable); });
  good->then([](bool) { throw Error("the task failed"); });
  good->then([&](bool durable) { told.push_back(durable && !good->wait_for(0)); });
  gate.open();
  bad->wait();
  good->then([&](bool durable) { told.push_back(durable); });
  EXPECT_EQ(told, (std::vector{true, false, true}));
  EXPECT_EQ(good->take_warnings(), std::vector<std::string>{"the task failed"});
  EXPECT_EQ(good->result(), "run/000001-step-1");
}

TEST(FileSink, LeavesTheOldFileOrTheNewAfterAnyPowerCut) {
  Saves run;
  State state;
  const auto save = [&](int64_t step) {
    run.snapshotter
        .save(snapshot::lazy_request(state.set(step).tensors()), store::file_sink(run.storage, "file"))
        ->result();
  };
  save(1);
  std::vector<std::shared_ptr<MemoryStorage>> cuts;
  run.storage->before = [&](std::string_view) { cuts.push_back(run.storage->after_power_cut(0)); };
  save(2);
  cuts.push_back(run.storage->after_power_cut(0));
  for (const auto& cut : cuts) {
    snapshot::restore(*store::Reader::open_file(cut, "file"), snapshot::restore_request(state.tensors()));
    EXPECT_TRUE(state.is(cut == cuts.back() ? 2 : 1));
  }
}

}  // namespace
}  // namespace tidemill::testing
