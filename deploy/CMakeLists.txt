# `cmake --install` and the `package` target give a tree that runs wherever it is put. It holds every library
# but those of the system and of the GPU's driver.
set(library_folder lib/mekong)
set_target_properties(mekong mekong-worker PROPERTIES INSTALL_RPATH "$ORIGIN/../${library_folder}")
install(TARGETS mekong mekong-worker RUNTIME_DEPENDENCY_SET libraries DESTINATION bin)

# UCC and UCX load their parts from folders beside themselves.
file(GLOB ucc_parts ${ucc_LIBDIR}/ucc/libucc_cl_basic.so* ${ucc_LIBDIR}/ucc/libucc_[em]c_cpu.so*
     ${ucc_LIBDIR}/ucc/libucc_tl_self.so* ${ucc_LIBDIR}/ucc/libucc_tl_ucp.so*)
install(FILES ${ucc_parts} DESTINATION ${library_folder}/ucc)
add_library(ucc_over_ucx MODULE IMPORTED)
set_target_properties(ucc_over_ucx PROPERTIES IMPORTED_LOCATION ${ucc_LIBDIR}/ucc/libucc_tl_ucp.so)
install(IMPORTED_RUNTIME_ARTIFACTS ucc_over_ucx RUNTIME_DEPENDENCY_SET libraries DESTINATION ${library_folder}/ucc)
install(RUNTIME_DEPENDENCY_SET libraries DESTINATION ${library_folder}
  PRE_EXCLUDE_REGEXES "^libcuda\\.so" POST_EXCLUDE_REGEXES "^(/usr)?/lib")

install(DIRECTORY ${PROJECT_SOURCE_DIR}/demo/model/ DESTINATION share/mekong/demo)
install(FILES ${PROJECT_SOURCE_DIR}/proto/inference.proto DESTINATION share/mekong/proto)
install(PROGRAMS slurm.sh ssh.sh DESTINATION share/mekong/deploy)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION share/doc/mekong)

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME mekong-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
include(CPack)
