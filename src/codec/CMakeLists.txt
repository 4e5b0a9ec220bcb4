target_sources(tidemill PRIVATE
  ans_decoder.cpp ans_encoder.cpp blob.cpp compress.cpp decoder.cpp device_codec.cpp elements.cpp encoder.cpp
  envelope.cpp options.cpp scalar_kernels.cpp simd_kernels.cpp tiling.cpp
  batch/batch.cpp batch/cpu_backend.cpp batch/nvcomp.cpp batch/self_check.cpp batch/timing.cpp)
if(TIDEMILL_HAS_CUDA)
  target_sources(tidemill PRIVATE cuda/kernels.cu)
  # The kernels call the host's constexpr functions, and a register spill should not pass unseen.
  set_source_files_properties(cuda/kernels.cu TARGET_DIRECTORY tidemill PROPERTIES COMPILE_OPTIONS
                              "--expt-relaxed-constexpr;-Xptxas=--warn-on-spills")
else()
  target_sources(tidemill PRIVATE no_cuda/no_cuda.cpp)
endif()
