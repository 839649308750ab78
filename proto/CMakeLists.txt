# mekong_proto(NAME [SERVICE] DEPS ...) compiles NAME.proto into mekong_NAME_proto, included as
# "proto/NAME.pb.h". A service's stubs are a library apart, mekong_NAME_grpc, as their headers are slow.
function(mekong_proto name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "SERVICE" "" "DEPS")
  set(folder ${PROJECT_BINARY_DIR}/generated)
  set(stem ${folder}/proto/${name})
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/${name}.proto)
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(OUTPUT ${stem}.pb.cc ${stem}.pb.h DEPENDS ${source}
    COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out ${folder} ${source})
  mekong_library(${name}_proto SOURCES ${stem}.pb.cc ${stem}.pb.h DEPS protobuf::libprotobuf ${arg_DEPS})
  target_compile_options(mekong_${name}_proto PRIVATE -O1 -w)
  if(arg_SERVICE)
    add_custom_command(OUTPUT ${stem}.grpc.pb.cc ${stem}.grpc.pb.h DEPENDS ${source}
      COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --grpc_out ${folder}
              --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${source})
    mekong_library(${name}_grpc SOURCES ${stem}.grpc.pb.cc ${stem}.grpc.pb.h DEPS mekong_${name}_proto gRPC::grpc++)
    target_compile_options(mekong_${name}_grpc PRIVATE -O1 -w)
  endif()
endfunction()

mekong_proto(model)
mekong_proto(step)
mekong_proto(inference SERVICE)
mekong_proto(health)
mekong_proto(cluster SERVICE DEPS mekong_model_proto mekong_step_proto)

file(GLOB_RECURSE worker_sources CONFIGURE_DEPENDS *.proto ../checkpoint/*.cc ../kernels/*.h ../kernels/*.cc
     ../kernels/*.cu ../kernels/*.cuh ../parallel/*.cc ../worker/*.h ../worker/*.cc)
set(build_source ${PROJECT_BINARY_DIR}/generated/proto/build.cc)
add_custom_command(OUTPUT ${build_source} DEPENDS ${worker_sources} write_build.cmake VERBATIM
  COMMAND ${CMAKE_COMMAND} -DVERSION=${PROJECT_VERSION} "-DSOURCES=${worker_sources}" -DOUTPUT=${build_source}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/write_build.cmake)
mekong_library(cluster_protocol SOURCES ${build_source} DEPS mekong_cluster_proto)
