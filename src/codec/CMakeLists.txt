target_sources(tidemill PRIVATE
  ans_decoder.cpp ans_encoder.cpp blob.cpp compress.cpp decoder.cpp elements.cpp encoder.cpp envelope.cpp
  options.cpp scalar_kernels.cpp simd_kernels.cpp tiling.cpp)
