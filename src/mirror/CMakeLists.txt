target_sources(tidemill PRIVATE copier.cpp copy.cpp holdings.cpp mirror.cpp sources.cpp watched_storage.cpp)
