target_sources(tidemill PRIVATE adamw.cpp adamw_simd.cpp backings.cpp block.cpp disk_update.cpp host_access.cpp
                                lanes.cpp layout.cpp make_optimizer.cpp narrow.cpp optimizer.cpp pipeline.cpp
                                schedule.cpp sharing.cpp sum_terms.cpp timeline.cpp)
# Without fused multiply-adds, every SIMD target gives the scalar twin's bits.
set_source_files_properties(adamw.cpp adamw_simd.cpp TARGET_DIRECTORY tidemill
                            PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
