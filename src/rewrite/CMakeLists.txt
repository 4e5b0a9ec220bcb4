target_sources(tidemill PRIVATE copy_whole.cpp pace.cpp plan.cpp rewrite_file.cpp rewriter.cpp run_job.cpp)
