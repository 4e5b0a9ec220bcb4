target_sources(tidemill PRIVATE device.cpp work_queue.cpp cpu/cpu_device.cpp cuda/cuda_device.cpp cuda/driver.cpp)
