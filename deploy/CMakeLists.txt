# `cmake --install` and the `package` target give a tree that runs wherever it is put. It holds every library
# but those of the system and of the GPU's driver.
set(library_folder lib/mekong)
install(TARGETS mekong mekong-worker RUNTIME_DEPENDENCY_SET libraries DESTINATION bin)

# Left to itself, CMake would make room for the installed search path with empty entries, which mean the
# current folder. Instead the programs are built with both paths, and lose the build's when installed.
set(installed_path "$ORIGIN/../${library_folder}")
get_filename_component(nccl_folder "${NCCL_LIBRARY}" DIRECTORY)
foreach(program mekong mekong-worker)
  set_property(TARGET ${program} PROPERTY BUILD_WITH_INSTALL_RPATH ON)
  set_property(TARGET ${program} PROPERTY INSTALL_RPATH ${installed_path} ${nccl_folder})
  install(CODE "file(RPATH_SET FILE \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/bin/${program}\"
                     NEW_RPATH [[${installed_path}]])")
endforeach()

# UCC and UCX load their parts from folders beside themselves.
file(GLOB ucc_parts ${ucc_LIBDIR}/ucc/libucc_cl_basic.so* ${ucc_LIBDIR}/ucc/libucc_[em]c_cpu.so*
     ${ucc_LIBDIR}/ucc/libucc_tl_self.so* ${ucc_LIBDIR}/ucc/libucc_tl_ucp.so*)
install(FILES ${ucc_parts} DESTINATION ${library_folder}/ucc)
add_library(ucc_over_ucx MODULE IMPORTED)
set_target_properties(ucc_over_ucx PROPERTIES IMPORTED_LOCATION ${ucc_LIBDIR}/ucc/libucc_tl_ucp.so)
install(IMPORTED_RUNTIME_ARTIFACTS ucc_over_ucx RUNTIME_DEPENDENCY_SET libraries DESTINATION ${library_folder}/ucc)
install(CODE "if(POLICY CMP0207)\n  cmake_policy(SET CMP0207 NEW)\nendif()")
install(RUNTIME_DEPENDENCY_SET libraries DESTINATION ${library_folder}
  PRE_EXCLUDE_REGEXES "^libcuda\\.so" POST_EXCLUDE_REGEXES "^(/usr)?/lib")

install(DIRECTORY ${PROJECT_SOURCE_DIR}/demo/model/ DESTINATION share/mekong/demo)
install(FILES ${PROJECT_SOURCE_DIR}/proto/inference.proto DESTINATION share/mekong/proto)
install(PROGRAMS slurm.sh ssh.sh DESTINATION share/mekong/deploy)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION share/doc/mekong)

set(licenses share/doc/mekong/licenses)
install(FILES ${XGRAMMAR_SOURCE_DIR}/LICENSE ${XGRAMMAR_SOURCE_DIR}/NOTICE DESTINATION ${licenses}/xgrammar)
install(FILES ${XGRAMMAR_SOURCE_DIR}/3rdparty/dlpack/LICENSE DESTINATION ${licenses}/dlpack)
install(FILES ${XGRAMMAR_SOURCE_DIR}/3rdparty/picojson/picojson.h DESTINATION ${licenses}/picojson)  # at its top
set(environments ${PROJECT_SOURCE_DIR}/.env/build)
if(MEKONG_CUDA)
  list(APPEND environments ${PROJECT_SOURCE_DIR}/.env/cuda)
endif()
install(CODE "set(environments [[${environments}]])\nset(libraries ${library_folder})\nset(licenses ${licenses})")
install(SCRIPT install_licenses.cmake)

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME mekong-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
include(CPack)
