target_sources(tidemill PRIVATE copier.cpp copy.cpp holdings.cpp lineage.cpp mirror.cpp relation.cpp
               sources.cpp watched_storage.cpp)
