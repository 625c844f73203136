cmake_minimum_required(VERSION 3.25)
project(Fuseline VERSION 0.1.0 LANGUAGES C CXX)

option(FUSELINE_PYTHON "Build the Python extension" OFF)
option(FUSELINE_STATIC_LLVM "Link LLVM in, and hide its symbols; for the Python package" OFF)
option(FUSELINE_TESTS "Build the C++ tests and benchmarks" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(cmake/BuildSpeed.cmake)
include(cmake/Dependencies.cmake)

# Contraction would change the rounding of the interpreter and of the math functions' constants.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)
add_compile_definitions($<$<COMPILE_LANGUAGE:C>:_GNU_SOURCE>)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cpp src/runtime/*.c)
list(FILTER core_sources EXCLUDE REGEX "/src/(capture|cli)/[^/]*$")

# Half of the code only reads, describes or reports. Optimised for size, it builds a third faster.
set(cold_folders "/src/(aot|formats|inspect|minify|narrow|ops/families)/")
set(cold_sources ${core_sources})
list(FILTER cold_sources INCLUDE REGEX ${cold_folders})
list(FILTER core_sources EXCLUDE REGEX ${cold_folders})
add_library(fuseline_cold OBJECT ${cold_sources})
speed_up_build(fuseline_cold <filesystem> <fuseline/executor/program.h> <ops/compose.h>)
target_compile_options(fuseline_cold PRIVATE $<$<CONFIG:Release>:-Os>)
target_include_directories(fuseline_cold PRIVATE include src)
target_include_directories(fuseline_cold SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})
target_link_libraries(fuseline_cold PRIVATE fmt::fmt nlohmann_json::nlohmann_json)

add_library(fuseline STATIC ${core_sources} $<TARGET_OBJECTS:fuseline_cold>)
add_library(Fuseline::fuseline ALIAS fuseline)
speed_up_build(fuseline <ops/operator.h> <plan/plan.h>)
target_compile_features(fuseline PUBLIC cxx_std_20)
target_include_directories(fuseline PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_include_directories(fuseline SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
target_link_libraries(fuseline PUBLIC fmt::fmt PRIVATE
  ${llvm_libraries} ${ZIP_LIBRARY} Threads::Threads $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

if(FUSELINE_STATIC_LLVM)
  # As an object of each program, it is there before the linker looks at LLVM.
  add_library(fuseline_arc4random OBJECT src/codegen/arc4random.c)
  target_link_libraries(fuseline INTERFACE $<TARGET_OBJECTS:fuseline_arc4random>)
endif()

# The library with its private headers, for the project's own programs.
add_library(fuseline_internals INTERFACE)
target_include_directories(fuseline_internals INTERFACE src)
target_link_libraries(fuseline_internals INTERFACE fuseline)

# The kernel cache tells builds apart by the version, and by the linker's hash of the whole file.
set_source_files_properties(src/codegen/kernel_cache.cpp PROPERTIES
  COMPILE_DEFINITIONS FUSELINE_VERSION="${PROJECT_VERSION}")
target_link_options(fuseline INTERFACE LINKER:--build-id=sha1)

# `fuseline build` writes these files out again, so their text is part of the library.
file(GLOB embedded_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src
  src/runtime/*.c src/runtime/*.h src/aot/templates/*)
set(embedded_text "")
foreach(file IN LISTS embedded_files)
  file(READ src/${file} text)
  string(APPEND embedded_text "{\"${file}\", R\"embedded(${text})embedded\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS src/${file})
endforeach()
file(CONFIGURE OUTPUT embedded/embedded_files.inc CONTENT "@embedded_text@" @ONLY)
set_source_files_properties(src/aot/c_text.cpp PROPERTIES
  INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/embedded)

file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.cpp)
add_executable(fuseline_cli ${cli_sources})
set_target_properties(fuseline_cli PROPERTIES OUTPUT_NAME fuseline INSTALL_RPATH_USE_LINK_PATH ON)
speed_up_build(fuseline_cli <filesystem>)
target_compile_options(fuseline_cli PRIVATE $<$<CONFIG:Release>:-Oz>)
target_compile_definitions(fuseline_cli PRIVATE FUSELINE_VERSION="${PROJECT_VERSION}")
target_link_libraries(fuseline_cli PRIVATE fuseline_internals CLI11::CLI11 nlohmann_json::nlohmann_json)

if(NOT FUSELINE_STATIC_LLVM AND NOT SKBUILD)
  include(cmake/Install.cmake)
endif()
if(FUSELINE_PYTHON)
  add_subdirectory(python)
endif()
if(FUSELINE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
