find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp ${PROJECT_SOURCE_DIR}/src/capture/*.cpp)
nanobind_add_module(_core NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${binding_sources})
target_include_directories(_core SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_compile_definitions(_core PRIVATE FUSELINE_VERSION="${PROJECT_VERSION}")
speed_up_build(_core <nanobind/nanobind.h>)
# It converts every std::function, while minify.cpp binds one as a class.
set_source_files_properties(bindings/passes.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(_core PRIVATE fuseline_internals)
set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION fuseline)
  # No one path from the folder of scripts to the bundled libraries holds wherever pip may install.
  option(FUSELINE_PORTABLE "For a wheel into which auditwheel will bundle libraries" OFF)
  if(FUSELINE_PORTABLE)
    install(TARGETS fuseline_cli RUNTIME DESTINATION fuseline/bin)
    configure_file(launcher.in launcher/fuseline @ONLY)
    install(PROGRAMS ${CMAKE_CURRENT_BINARY_DIR}/launcher/fuseline DESTINATION "${SKBUILD_SCRIPTS_DIR}")
    # The notices of what is linked in or bundled, as Debian has them.
    foreach(package IN ITEMS llvm-19-dev libfmt-dev libcli11-dev nlohmann-json3-dev libdlpack-dev
        libprotozero-dev libzip-dev libzstd-dev libbz2-1.0 libssl3)
      install(FILES /usr/share/doc/${package}/copyright OPTIONAL
        DESTINATION "${SKBUILD_METADATA_DIR}/licenses/${package}")
    endforeach()
  else()
    install(TARGETS fuseline_cli RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}")
  endif()
else()
  # Beside the Python source, so that the checkout can be imported as it is.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/fuseline")
endif()
