set(picture_sources image_file.cc orientation.cc resize.cc)
set(reader_sources media_reader.cc processor_config.cc sources.cc video_file.cc)
mekong_library(media
  SOURCES ${picture_sources} ${reader_sources}
  DEPS mekong_checkpoint mekong_inference_grpc mekong_process mekong_step_proto mekong_text CURL::libcurl
       OpenSSL::Crypto PkgConfig::codecs)
target_compile_options(mekong_media PRIVATE -O3)  # vectorises the resize

# These files spend most of their compile time on the headers that they share.
set_target_properties(mekong_media PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(group picture reader)
  set_source_files_properties(${${group}_sources} PROPERTIES UNITY_GROUP ${group})
endforeach()
