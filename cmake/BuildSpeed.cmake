# Most of the compiler's time goes into reading headers and instantiating their templates, which it
# does again for each file. So the headers are precompiled, and files are compiled in batches.

option(FUSELINE_UNITY "Compile the files of a folder together, which halves a full build" ON)

# The other arguments are headers that most files of the target need.
function(speed_up_build target)
  set(headers <algorithm> <cmath> <functional> <map> <mutex> <numeric> <set> <unordered_map>
    <fuseline/ir/graph.h> ${ARGN})
  list(TRANSFORM headers REPLACE "(.*)>" "$<$<COMPILE_LANGUAGE:CXX>:\\1$<ANGLE-R>>")
  target_precompile_headers(${target} PRIVATE ${headers})

  # A batch never crosses folders, so a private name need only be unique within its folder.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${FUSELINE_UNITY} UNITY_BUILD_MODE GROUP)
  set(batch_size 24)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER "${folder}" folder)
    list(LENGTH seen_in_${folder} count)
    list(APPEND seen_in_${folder} ${source})
    math(EXPR batch "${count} / ${batch_size}")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder}_${batch})
  endforeach()
endfunction()
