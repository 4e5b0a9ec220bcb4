target_sources(tidemill PRIVATE buffer.cpp dtype.cpp machine.cpp parallel.cpp)
