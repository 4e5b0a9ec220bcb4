target_sources(tidemill PRIVATE
  capture.cpp checkpointer.cpp device_lane.cpp device_pass.cpp device_reader.cpp device_scratch.cpp
  device_witness.cpp device_writer.cpp digests.cpp downloads.cpp fetch_strided.cpp file.cpp flush.cpp
  live_tensor.cpp read_chunks.cpp region.cpp restore.cpp snapshotter.cpp staging_pool.cpp
  write_file.cpp)
