// Copies one checkpoint to a mirror, or the form into which it has been rewritten. Every chunk is checked
// against its checksum on the way, and the copy shows only once it is whole. For the mirror's one writer.
#pragma once

#include <functional>

#include "mirror/holdings.h"
#include "tidemill/codec.h"

namespace tidemill::mirror {

// The local checkpoint cannot be read. The mirror is not to blame.
class BadSource : public Error {
 public:
  BadSource(const std::string& message, store::Health health) : Error(message), health(health) {}
  store::Health health;  // Gone, damaged or unreadable.
};

struct Copying {
  store::Folder& from;
  store::Folder& to;
  const Holdings& there;  // What `to` holds.
  CodecOptions codec;
  size_t threads = 1;
  // Called between blocks with the share that is done, on any thread. It may wait, or throw.
  std::function<void(double done)> proceed;
};

// The copy's name has that sequence number. One that is stored as differences is made whole, unless the
// mirror has its base. With `new_names` its files get names that no other writer can be using.
void copy_checkpoint(const Copying& copying, const Held& held, uint64_t sequence, bool new_names);

// Gives the mirror's twin the local form. Returns false if the mirror's other checkpoints do not allow it.
bool copy_form(const Copying& copying, const Held& held);

}  // namespace tidemill::mirror
