target_sources(tidemill PRIVATE chunk.cpp options.cpp tiling.cpp)
