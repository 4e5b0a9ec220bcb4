#include "store/other_formats.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "store/container.h"

namespace tidemill::store {
namespace {

using namespace std::string_view_literals;

constexpr uint64_t kBytesLookedAt = 512;

struct Signature {
  size_t offset;
  std::string_view bytes;
  std::string_view what;
};

constexpr std::array kSignatures = {
    Signature{0, "TDMZ", "one tensor from tidemill.compress; give its bytes to tidemill.decompress"},
    Signature{7, "\0{"sv, "a safetensors file; read it with safetensors"},
    Signature{0, "PK\x03\x04", "a zip archive"},
    Signature{0, "\x80\x02\x8a\x0a\x6c\xfc", "a file from torch.save; read it with torch.load"},
    Signature{0, "\x80\x02", "a Python pickle"},
    Signature{0, "\x80\x03", "a Python pickle"},
    Signature{0, "\x80\x04", "a Python pickle"},
    Signature{0, "\x80\x05", "a Python pickle"},
    Signature{0, "\x93NUMPY", "a numpy array; read it with numpy.load"},
    Signature{0, "GGUF", "a GGUF file"},
    Signature{0, "\x89HDF", "an HDF5 file"},
    Signature{0, "\x1f\x8b", "a gzip file; decompress it first"},
    Signature{0, "\x28\xb5\x2f\xfd", "a zstd file; decompress it first"},
    Signature{257, "ustar", "a tar archive; extract it first"},
    Signature{0, "version https://git-lfs", "a Git LFS pointer; run `git lfs pull` to get the real file"},
};

std::string_view recognize(std::string_view start) {
  if (start.starts_with("PK") && start.find("data.pkl") != std::string_view::npos) {
    return "a file from torch.save; read it with torch.load";
  }
  for (const auto& [offset, bytes, what] : kSignatures) {
    if (offset < start.size() && start.substr(offset).starts_with(bytes)) return what;
  }
  const auto is_text = [](unsigned char c) { return c >= ' ' || c == '\t' || c == '\n' || c == '\r'; };
  if (!std::ranges::all_of(start, is_text)) return "a file of some other format";
  const size_t first = start.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  return first != std::string_view::npos && (start[first] == '{' || start[first] == '[') ? "JSON" : "text";
}

}  // namespace

void refuse_other_format(const ReadFile& file) {
  if (may_be_container(file)) return;
  Buffer scratch;
  const ConstBytes start = file.read(0, std::min(file.size(), kBytesLookedAt), scratch);
  fail("it is not a tidemill file, but {}",
       recognize({reinterpret_cast<const char*>(start.data()), start.size()}));
}

}  // namespace tidemill::store
