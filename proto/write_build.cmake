# cmake -DVERSION=... -DSOURCES=a;b -DOUTPUT=file -P write_build.cmake defines wire::kBuild.
foreach(source IN LISTS SOURCES)
  file(SHA256 ${source} hash)
  string(SHA256 total "${total}${hash}")
endforeach()
string(SUBSTRING ${total} 0 12 total)
file(WRITE ${OUTPUT} "#include <string_view>
namespace mekong::wire { extern const std::string_view kBuild = \"${VERSION}+${total}\"; }
")
