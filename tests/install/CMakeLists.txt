# A project of its own, which knows Fuseline only as it is installed.
cmake_minimum_required(VERSION 3.25)
project(Outside LANGUAGES CXX)

find_package(Fuseline 0.1 REQUIRED)
add_executable(outside outside.cpp)
target_link_libraries(outside PRIVATE Fuseline::fuseline)
