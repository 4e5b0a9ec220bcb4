target_sources(tidemill PRIVATE region.cpp)
