target_sources(tidemill PRIVATE cost.cpp saving.cpp training.cpp)
