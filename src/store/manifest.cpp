#include "store/manifest.h"

#include <map>
#include <unordered_map>

#include "store/names.h"
#include "store/required_features.h"
#include "store/wire.h"

namespace tidemill::store {
namespace {

// Gathers the ranks' reports of one tensor.
class Merger {
 public:
  Merger(std::string_view name, DType dtype, const Shape& shape)
      : tensor_{std::string(name), dtype, shape, {}} {}

  void add(uint32_t rank, RankReport::Shard shard) {
    if (shard.dtype != tensor_.dtype || shard.global_shape != tensor_.shape ||
        !shard.box.within(tensor_.shape)) {
      fail("ranks disagree on {}: rank {} has part of {}, an earlier rank of {}", tensor_.name, rank,
           describe(shard.dtype, shard.global_shape), describe(tensor_.dtype, tensor_.shape));
    }
    if (shard.box.empty()) return;
    Shape key = shard.box.offset;
    key.insert(key.end(), shard.box.shape.begin(), shard.box.shape.end());
    Seen& seen = seen_.try_emplace(std::move(key), Seen{rank, shard.digest}).first->second;
    if (seen.digest != shard.digest) {
      fail("{} should be the same on ranks {} and {}, but their values differ", tensor_.name, seen.rank,
           rank);
    }
    if (shard.entry && !std::exchange(seen.stored, true)) {
      tensor_.pieces.push_back({rank, *shard.entry, std::move(shard.box)});
    }
  }

  TensorPieces finish() {
    std::vector<Box> boxes;
    boxes.reserve(tensor_.pieces.size());
    for (const Piece& piece : tensor_.pieces) boxes.push_back(piece.box);
    if (!covers_exactly(Box::whole(tensor_.shape), boxes)) {
      fail("the ranks' shards of {} overlap or leave a gap; every rank that holds part of it must save it",
           tensor_.name);
    }
    return std::move(tensor_);
  }

 private:
  struct Seen {
    uint32_t rank;
    uint64_t digest;
    bool stored = false;
  };

  TensorPieces tensor_;
  std::map<Shape, Seen> seen_;
};

void write_identity(WireWriter& out, const FileIdentity& file) {
  out.number(file.size);
  out.word(file.index_checksum);
}

FileIdentity read_identity(WireReader& in) {
  return {in.number(), in.word()};
}

void write_box(WireWriter& out, const Box& box) {
  out.shape(box.offset);
  out.shape(box.shape);
}

Box read_box(WireReader& in) {
  return {in.shape(), in.shape()};
}

}  // namespace

std::string manifest_file(const Manifest& manifest) {
  return make_header(FileKind::kManifest) + make_trailer(encode_manifest(manifest), kHeaderBytes).bytes;
}

std::string encode_manifest(const Manifest& manifest) {
  Features features;
  if (manifest.metric) features.insert(kMetricFeature);
  if (!manifest.token.empty()) features.insert(kRewrittenFeature);
  if (manifest.base) features.insert(kDifferencesFeature);
  if (manifest.thinned) features.insert(kThinnedFeature);
  WireWriter out;
  write_features(out, features);
  out.number(manifest.step);
  out.number(manifest.files.size());
  for (const FileIdentity& file : manifest.files) write_identity(out, file);
  out.number(manifest.shared.size());
  for (const TensorPieces& tensor : manifest.shared) {
    out.text(tensor.name);
    out.dtype(tensor.dtype);
    out.shape(tensor.shape);
    out.number(tensor.pieces.size());
    for (const Piece& piece : tensor.pieces) {
      out.number(piece.rank);
      out.number(piece.entry);
      write_box(out, piece.box);
    }
  }
  if (manifest.metric) out.word(std::bit_cast<uint64_t>(*manifest.metric));
  if (!manifest.token.empty()) {
    out.text(manifest.token);
    write_identity(out, manifest.origin);
  }
  if (manifest.base) {
    out.text(manifest.base->name);
    write_identity(out, manifest.base->origin);
  }
  return out.take();
}

Manifest decode_manifest(std::string_view bytes) {
  WireReader in(bytes);
  const Features features =
      read_features(in, {kMetricFeature, kRewrittenFeature, kDifferencesFeature, kThinnedFeature});
  Manifest manifest;
  manifest.step = in.number();
  manifest.files.resize(in.count(9));
  if (manifest.files.empty()) fail<CorruptionError>("the manifest names no file");
  for (FileIdentity& file : manifest.files) file = read_identity(in);
  for (size_t tensors = in.count(4); tensors > 0; --tensors) {
    TensorPieces tensor{std::string(in.text()), in.dtype(), in.shape(), {}};
    bool possible = checked_byte_size(tensor.dtype, tensor.shape).has_value();
    for (size_t pieces = in.count(4); pieces > 0; --pieces) {
      tensor.pieces.push_back({uint32_t(in.number(manifest.files.size() - 1)), in.number(), read_box(in)});
      possible = possible && tensor.pieces.back().box.within(tensor.shape);
    }
    if (!possible) fail<CorruptionError>("the manifest gives a tensor an impossible shape");
    manifest.shared.push_back(std::move(tensor));
  }
  if (features.contains(kMetricFeature)) manifest.metric = std::bit_cast<double>(in.word());
  if (features.contains(kRewrittenFeature)) {
    manifest.token = in.text();
    manifest.origin = read_identity(in);
    if (!is_token(manifest.token)) fail<CorruptionError>("the manifest gives its files impossible names");
  }
  if (features.contains(kDifferencesFeature)) {
    manifest.base = {std::string(in.text()), read_identity(in)};
    if (!parse_checkpoint_name(manifest.base->name)) {
      fail<CorruptionError>("the manifest gives its base an impossible name");
    }
  }
  manifest.thinned = features.contains(kThinnedFeature);
  in.expect_end();
  return manifest;
}

std::string encode_report(const RankReport& report) {
  WireWriter out;
  out.number(report.step);
  write_identity(out, report.file);
  out.number(report.shards.size());
  for (const RankReport::Shard& shard : report.shards) {
    out.text(shard.name);
    out.dtype(shard.dtype);
    out.shape(shard.global_shape);
    write_box(out, shard.box);
    out.number(shard.entry ? *shard.entry + 1 : 0);
    out.word(shard.digest);
  }
  return out.take();
}

Manifest merge_reports(std::span<const std::string> reports) {
  Manifest manifest;
  std::vector<Merger> mergers;
  std::unordered_map<std::string_view, size_t> by_name;
  for (uint32_t rank = 0; rank < reports.size(); ++rank) {
    WireReader in(reports[rank]);
    const int64_t step = in.number();
    if (rank == 0) manifest.step = step;
    if (step != manifest.step) {
      fail("rank 0 is saving step {} and rank {} step {}; all ranks must make the same saves", manifest.step,
           rank, step);
    }
    manifest.files.push_back(read_identity(in));
    for (size_t left = in.count(1); left > 0; --left) {
      const std::string_view name = in.text();
      RankReport::Shard shard{{}, in.dtype(), in.shape(), read_box(in), {}, 0};
      if (const uint64_t entry = in.number()) shard.entry = entry - 1;
      shard.digest = in.word();
      const auto [found, is_new] = by_name.try_emplace(name, mergers.size());
      if (is_new) mergers.emplace_back(name, shard.dtype, shard.global_shape);
      mergers[found->second].add(rank, std::move(shard));
    }
  }
  for (Merger& merger : mergers) manifest.shared.push_back(merger.finish());
  return manifest;
}

}  // namespace tidemill::store
