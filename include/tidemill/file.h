// Named tensors in one compressed, checksummed file.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "tidemill/codec.h"
#include "tidemill/tensor.h"

namespace tidemill {

using Tensors = std::map<std::string, TensorView>;

// Replaces the file atomically. It is durable on return.
void save(const Tensors& tensors, const std::filesystem::path& path, CodecOptions options = {});

// The tensors in a file or a checkpoint's folder, with null data pointers.
Tensors list_tensors(const std::filesystem::path& path);

// Fills the given tensors, which may be any subset, from a file or a checkpoint's folder.
void load(const Tensors& into, const std::filesystem::path& path);

}  // namespace tidemill
