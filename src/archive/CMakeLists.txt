target_sources(tidemill PRIVATE batches.cpp packer.cpp unpacker.cpp)
