# Most of the compiler's time goes into reading headers and instantiating their templates, which it
# does again for each file. So the headers are precompiled, and files are compiled in batches.

option(FUSELINE_UNITY "Compile the files of a folder together, which halves a full build" ON)

# The other arguments are headers that most files of the target need.
function(speed_up_build target)
  set(headers <algorithm> <chrono> <cmath> <deque> <functional> <map> <mutex> <numeric> <set>
    <span> <unordered_map>
    <fuseline/ir/graph.h> ${ARGN})
  list(TRANSFORM headers REPLACE "(.*)>" "$<$<COMPILE_LANGUAGE:CXX>:\\1$<ANGLE-R>>")
  target_precompile_headers(${target} PRIVATE ${headers})

  # A batch is one folder, within which `tools/check_batches.py` keeps private names apart.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${FUSELINE_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER "${folder}" folder)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endfunction()
