// Streams files into an archive. One thread at a time calls it; after an exception the archive is unusable.
#pragma once

#include <deque>
#include <memory>
#include <string>

#include "archive/base.h"
#include "archive/batches.h"
#include "store/storage.h"

namespace tidemill::archive {

// The next bytes of a file, and how to see them. A wrong dtype or shape costs ratio and nothing else.
struct Span {
  std::string name;
  DType dtype = DType::kUInt8;
  Shape shape;
};

class Packer {
 public:
  Packer(std::unique_ptr<store::WriteFile> out, CodecOptions options, size_t threads = 0);

  // The spans must add up to the file's size. Each becomes one tensor of the archive. `bases` go by position
  // in `spans`, and this returns the positions of those that were worth using.
  std::vector<size_t> add(const store::ReadFile& file, std::vector<Span> spans,
                          const Progress& progress = nullptr, const Bases& bases = {});

  // Returns the archive's size, once it is durable.
  uint64_t finish(std::string metadata);

 private:
  struct Worker {
    explicit Worker(CodecOptions options) : encoder(options) {}

    // Puts a difference, or nothing, in the place of `own` if that is smaller by over `margin` bytes.
    store::ChunkEntry improve(Bytes own, size_t margin, codec::ChunkShape shape, codec::TileBytes values,
                              codec::TileBytes from);

    codec::Encoder encoder;
    codec::DifferenceEncoder differences;
    BaseReader base;
    Buffer in;
    Buffer out;
    Buffer difference;
  };

  void append(ConstBytes bytes);

  std::unique_ptr<store::WriteFile> out_;
  uint64_t size_ = 0;
  store::Index index_;
  std::deque<Worker> workers_;
};

}  // namespace tidemill::archive
