target_sources(tidemill PRIVATE base.cpp batches.cpp packer.cpp unpacker.cpp)
