# The command, the library with its headers, and what find_package(Fuseline) reads.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The public header includes the others by their paths within src/.
set(header_folder ${CMAKE_INSTALL_INCLUDEDIR}/fuseline)
install(FILES include/fuseline/fuseline.h DESTINATION ${header_folder})
install(DIRECTORY src/ DESTINATION ${header_folder} FILES_MATCHING PATTERN *.h PATTERN cli EXCLUDE)

install(TARGETS fuseline_cli)
install(TARGETS fuseline EXPORT FuselineTargets
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} ${header_folder})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Fuseline)
install(EXPORT FuselineTargets NAMESPACE Fuseline:: DESTINATION ${package_folder})
write_basic_package_version_file(FuselineConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/FuselineConfig.cmake ${PROJECT_BINARY_DIR}/FuselineConfigVersion.cmake
  DESTINATION ${package_folder})
