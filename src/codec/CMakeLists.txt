target_sources(tidemill PRIVATE
  ans_decoder.cpp ans_encoder.cpp blob.cpp compress.cpp decoder.cpp device_codec.cpp elements.cpp encoder.cpp
  envelope.cpp options.cpp scalar_kernels.cpp simd_kernels.cpp tiling.cpp
  batch/batch.cpp batch/cpu_backend.cpp batch/nvcomp.cpp batch/self_check.cpp no_cuda/no_cuda.cpp)
