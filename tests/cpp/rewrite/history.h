// A state that drifts as training does, and a folder whose older checkpoints are rewritten.
#pragma once

#include "rewrite/rewriter.h"
#include "store/names.h"
#include "support/saved_state.h"

namespace tidemill::testing {

// `version` tells one save from another, even of the same step.
struct Drifting {
  explicit Drifting(int64_t version, int64_t rows = 16)
      : version{version}, weights(rows * 64), frozen(256), moments(128) {
    uint32_t fixed = 1;
    auto fresh = static_cast<uint32_t>(version);
    const auto next = [](uint32_t& noise) { return (noise = noise * 1664525U + 1013904223U) >> 9; };
    for (uint32_t& bits : weights) bits = (0x3F800000U | next(fixed)) + (next(fresh) >> 11);
    for (uint32_t& bits : frozen) bits = 0x3F800000U | next(fixed);
    for (uint32_t& bits : moments) bits = 0x3F800000U | next(fresh);
  }

  Tensors tensors(bool thinned = false) {
    Tensors all = {{"version", {version.data(), DType::kInt64, {}, kHost}},
                   {"weights", {weights.data(), DType::kFloat32, {int64_t(weights.size()) / 64, 64}, kHost}},
                   {"frozen", {frozen.data(), DType::kFloat32, {256}, kHost}},
                   {"moments", {moments.data(), DType::kFloat32, {128}, kHost}}};
    if (thinned) std::erase_if(all, [](const auto& each) { return each.first == "moments"; });
    return all;
  }

  std::vector<int64_t> version;
  std::vector<uint32_t> weights;
  std::vector<uint32_t> frozen;
  std::vector<uint32_t> moments;
};

struct Policy {
  size_t keep = 0;
  int64_t every = 0;
  size_t best = 0;
  size_t weights = 0;
  bool differences = true;
};

struct Stored {
  int64_t step = 0;
  int64_t version = 0;
  bool thinned = false;

  auto operator<=>(const Stored&) const = default;
};

inline std::ostream& operator<<(std::ostream& out, const Stored& each) {
  return out << "step " << each.step << " version " << each.version << (each.thinned ? " thinned" : "");
}

// Reads all that a checkpoint holds, and checks every value. Throws as a restore does.
inline Stored read_checked(const std::shared_ptr<store::Storage>& storage, const std::string& path,
                           int64_t rows = 16, size_t rank = 0) {
  const auto reader = store::Reader::open_folder(storage, path);
  const store::Manifest manifest = reader->manifest().value_or(store::Manifest());
  Drifting found(-1, rows);
  snapshot::RestoreRequest request = snapshot::restore_request(found.tensors(manifest.thinned));
  request.rank = rank;
  snapshot::restore(*reader, request, {.threads = 1});
  const Drifting expected(found.version[0], rows);
  EXPECT_TRUE(found.weights == expected.weights && found.frozen == expected.frozen &&
              (manifest.thinned || found.moments == expected.moments))
      << path;
  EXPECT_EQ(reader->is_dropped(reader->find("moments", rank), rank), manifest.thinned) << path;
  return {manifest.step, found.version[0], manifest.thinned};
}

struct History : Saves {
  History(std::shared_ptr<MemoryStorage> given, Policy policy, size_t rank = 0, double timeout = 60)
      : Saves(
            std::move(given),
            either(either(store::keep_newest(policy.keep), store::keep_every(policy.every)),
                   either(keep_best(policy.best, store::Best::kLowest), store::keep_weights(policy.weights))),
            {.staging_bytes = 0, .threads = 1}) {
    rewrite::RewriteOptions options{
        .differences = policy.differences, .threads = 1, .rank = rank, .timeout_seconds = timeout};
    if (policy.weights > 0)
      options.droppable = [](const std::string&) { return std::vector<std::string>{"moments"}; };
    upkeep = rewriter = std::make_shared<rewrite::Rewriter>(folder, options);
  }

  std::string commit(int64_t step, int64_t version, std::shared_ptr<store::Group> group = nullptr) {
    Drifting state(version, rows);
    return start(step, snapshot::lazy_request(state.tensors()), std::move(group))->result();
  }

  std::string commit_and_rewrite(int64_t step, int64_t version) {
    std::string path = commit(step, version);
    settle();
    return path;
  }

  void settle() const { EXPECT_TRUE(rewriter->wait_for(100)); }

  std::vector<Stored> all() const {
    std::vector<Stored> found;
    for (const store::Checkpoint& each : folder->list())
      found.push_back(read_checked(storage, each.path, rows));
    return found;
  }

  store::Manifest manifest(const std::string& path) const { return store::read_manifest(*storage, path); }

  std::string file_of(const std::string& path) const {
    return store::join(path, store::rank_file_name(0, manifest(path).token));
  }

  // Nothing is left of a rewrite, and the two newest share nothing.
  void expect_tidy(size_t ranks = 1) const {
    const std::vector<store::Checkpoint> listed = folder->list();
    for (size_t i = 0; i < listed.size(); ++i) {
      std::vector<store::Listed> files = storage->list(listed[i].path);
      // A claim may outlast a power cut, and does no harm.
      std::erase_if(files,
                    [](const store::Listed& file) { return is_pin(file) || file.name == store::kClaimName; });
      EXPECT_EQ(files.size(), ranks + 1) << listed[i].path;
      EXPECT_FALSE(i + 2 >= listed.size() && manifest(listed[i].path).base) << listed[i].path;
    }
  }

  int64_t rows = 16;
  std::shared_ptr<rewrite::Rewriter> rewriter;
};

}  // namespace tidemill::testing
