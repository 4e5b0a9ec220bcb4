target_sources(tidemill PRIVATE
  box.cpp checkpoint_sink.cpp commit.cpp container.cpp fallback.cpp file_sink.cpp folder.cpp index.cpp
  local_storage.cpp manifest.cpp reader.cpp retention.cpp trainer_commit.cpp)
