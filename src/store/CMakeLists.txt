target_sources(tidemill PRIVATE
  box.cpp catalog.cpp checkpoint_sink.cpp commit.cpp container.cpp fallback.cpp file_sink.cpp folder.cpp index.cpp
  local_storage.cpp manifest.cpp open_files.cpp other_formats.cpp reader.cpp retention.cpp storage.cpp
  trainer_commit.cpp writer_lock.cpp)
target_sources(tidemill PRIVATE descriptor.cpp local_write_file.cpp)
