target_sources(tidemill PRIVATE
  buffer.cpp content_hash.cpp dtype.cpp fail.cpp machine.cpp parallel.cpp termination.cpp thread_pool.cpp)
