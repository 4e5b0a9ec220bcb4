target_sources(tidemill PRIVATE array.cpp disk.cpp io_threads.cpp ranges.cpp read_ahead.cpp read_cache.cpp
                                state_file.cpp version.cpp volume.cpp write_behind.cpp write_buffer.cpp)
