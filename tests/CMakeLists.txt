find_package(GTest REQUIRED)
find_program(FILECHECK FileCheck HINTS ${LLVM_TOOLS_BINARY_DIR} REQUIRED)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(fuseline_tests ${test_sources})
target_link_libraries(fuseline_tests PRIVATE fuseline_internals GTest::gtest_main)
speed_up_build(fuseline_tests <gtest/gtest.h>)
add_test(NAME unit COMMAND fuseline_tests --gtest_brief=1)

# A graph's first line gives the arguments for `fuseline opt`; the rest of its comments are checks.
file(GLOB graphs CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*.ir)
foreach(graph IN LISTS graphs)
  add_test(NAME ${graph} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} COMMAND bash -o pipefail -c
    [["$0" opt "$2" $(sed -n 's/^# opt//p' "$2") | "$1" "$2"]]
    $<TARGET_FILE:fuseline_cli> ${FILECHECK} ${graph})
endforeach()

if(NOT FUSELINE_STATIC_LLVM)
  add_test(NAME install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install/check_package.sh
    ${PROJECT_BINARY_DIR} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS})
endif()

# For the presets `sanitize` and `race`.
add_executable(parser_fuzzer EXCLUDE_FROM_ALL ir/parser_fuzzer.cpp)
target_link_libraries(parser_fuzzer PRIVATE fuseline_internals)
target_link_options(parser_fuzzer PRIVATE -fsanitize=fuzzer)

file(GLOB runtime_sources CONFIGURE_DEPENDS ../src/runtime/*.c runtime/*_test.cpp)
add_executable(runtime_tests EXCLUDE_FROM_ALL ${runtime_sources})
target_include_directories(runtime_tests PRIVATE ../src)
target_link_libraries(runtime_tests PRIVATE GTest::gtest_main Threads::Threads)

# The readers' fuzzers sanitize the code that sees a file's bytes, and take the rest as it is built.
file(GLOB_RECURSE reader_sources CONFIGURE_DEPENDS ../src/formats/*.cpp)
add_library(fuzzed_readers OBJECT EXCLUDE_FROM_ALL ${reader_sources}
  ../src/ir/literal_parser.cpp ../src/ir/scanner.cpp ../src/tensor/tensor.cpp)
set_target_properties(fuzzed_readers PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
set(fuzzing -fsanitize=address,undefined,fuzzer -fno-sanitize=vptr -fno-sanitize-recover=all)
target_compile_options(fuzzed_readers PUBLIC ${fuzzing} -O1 -gline-tables-only)
# The library has these files too, in batches with others. The first definition is the one used.
target_link_options(fuzzed_readers PUBLIC ${fuzzing} LINKER:--allow-multiple-definition)
target_link_libraries(fuzzed_readers PUBLIC fuseline_internals)
foreach(format IN ITEMS archive onnx safetensors npy)
  add_executable(${format}_fuzzer EXCLUDE_FROM_ALL formats/${format}_fuzzer.cpp)
  target_link_libraries(${format}_fuzzer PRIVATE fuzzed_readers)
endforeach()
