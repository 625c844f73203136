# The benchmarks that need the library's private headers.

foreach(name IN ITEMS barrier scaling)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE fuseline_internals)
endforeach()
