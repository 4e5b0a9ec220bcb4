// tidemill::compress and decompress for a tensor on a codec's device. Both block until they are done.
#pragma once

#include "codec/device_codec.h"

namespace tidemill::codec {

// `threads` encode the tiles that the device leaves to the host.
size_t compress(DeviceCodec& codec, const TensorView& tensor, Bytes out, size_t threads);
void decompress(DeviceCodec& codec, ConstBytes blob, const TensorView& tensor);

}  // namespace tidemill::codec
