cmake_minimum_required(VERSION 3.25)
project(tidemill_example LANGUAGES CXX)

find_package(tidemill 0.1 REQUIRED)

add_executable(resume resume.cpp)
target_link_libraries(resume PRIVATE tidemill::tidemill)
