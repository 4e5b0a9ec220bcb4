target_sources(tidemill PRIVATE
  bases.cpp box.cpp catalog.cpp checkpoint_sink.cpp commit.cpp container.cpp descriptor.cpp fallback.cpp
  file_sink.cpp folder.cpp index.cpp local_storage.cpp local_write_file.cpp manifest.cpp open_files.cpp
  other_formats.cpp pruning.cpp reader.cpp replace.cpp retention.cpp storage.cpp trainer_commit.cpp
  writer_lock.cpp)
