target_sources(tidemill PRIVATE
  buffer.cpp dtype.cpp fail.cpp machine.cpp parallel.cpp termination.cpp thread_pool.cpp)
