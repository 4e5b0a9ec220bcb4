# The sanitizers' builds spend much of their time parsing the same library headers, so they precompile those.
# Other builds do not: a precompiled header hides a missing #include, and keeps ccache from caching.
function(tidemill_precompile target)
  if(NOT TIDEMILL_SANITIZE)
    return()
  endif()
  set(headers algorithm array atomic chrono cmath condition_variable deque filesystem fstream functional future
              list map memory mutex numeric optional random set span string thread unordered_map unordered_set
              vector fmt/format.h ${ARGN})
  list(TRANSFORM headers REPLACE ".+" "<\\0>")
  target_precompile_headers(${target} PRIVATE ${headers})
endfunction()
