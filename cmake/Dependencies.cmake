find_package(LLVM 19.1 CONFIG QUIET HINTS /usr/lib/llvm-19)
find_package(fmt QUIET)
find_package(CLI11 QUIET)
find_package(nlohmann_json QUIET)
find_package(Threads REQUIRED)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h)
find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_reader.hpp)
find_library(ZIP_LIBRARY zip)

set(missing_names)
set(missing_packages)
macro(need found name packages)
  if(NOT ${found})
    list(APPEND missing_names "${name}")
    string(APPEND missing_packages " ${packages}")
  endif()
endmacro()
need(LLVM_FOUND "LLVM 19" "llvm-19-dev libzstd-dev zlib1g-dev")
need(fmt_FOUND fmt libfmt-dev)
need(CLI11_FOUND CLI11 libcli11-dev)
need(nlohmann_json_FOUND nlohmann-json nlohmann-json3-dev)
need(DLPACK_INCLUDE_DIR DLPack libdlpack-dev)
need(PROTOZERO_INCLUDE_DIR protozero libprotozero-dev)
need(ZIP_LIBRARY libzip libzip-dev)
if(missing_names)
  list(JOIN missing_names ", " missing_names)
  message(FATAL_ERROR
    "Building Fuseline needs ${missing_names}. On Debian, run `make packages` or\n"
    "  apt-get install${missing_packages}\n"
    "Set CMAKE_PREFIX_PATH if that is installed elsewhere. A wheel needs none of it.")
endif()

# The shared library by its path, so that a project that links Fuseline need not find LLVM.
get_target_property(llvm_libraries LLVM LOCATION)
if(FUSELINE_STATIC_LLVM)
  if(NOT TARGET ZLIB::ZLIB OR (LLVM_ENABLE_ZSTD AND NOT TARGET zstd::libzstd_shared))
    message(FATAL_ERROR "Linking LLVM statically needs zlib and zstd. On Debian, run\n"
      "  apt-get install libzstd-dev zlib1g-dev")
  endif()
  llvm_map_components_to_libnames(llvm_libraries AArch64 X86 BitWriter MCJIT Passes)
  # Triton and others bring an LLVM of their own into the process, so none of this one's symbols
  # may be seen. Its solver, Z3, is named but never called.
  add_link_options(LINKER:--exclude-libs,ALL LINKER:--gc-sections LINKER:--as-needed)
endif()
