find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(_core NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${binding_sources})
target_include_directories(_core SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_compile_definitions(_core PRIVATE FUSELINE_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE fuseline)
set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION fuseline)
  install(TARGETS fuseline_cli RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}")
else()
  # Beside the Python source, so that the checkout can be imported as it is.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/fuseline")
endif()
