# The command, the library with its public headers, and what find_package(Fuseline) reads.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(DIRECTORY include/fuseline DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS fuseline_cli)
install(TARGETS fuseline EXPORT FuselineTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Fuseline)
install(EXPORT FuselineTargets NAMESPACE Fuseline:: DESTINATION ${package_folder})
write_basic_package_version_file(FuselineConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/FuselineConfig.cmake ${PROJECT_BINARY_DIR}/FuselineConfigVersion.cmake
  DESTINATION ${package_folder})
