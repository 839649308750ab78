#include "coordinator/media/image_file.h"

#include <cstdio>  // jpeglib.h needs it first
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on
#include <png.h>
#include <webp/decode.h>
#include <webp/demux.h>

#include <array>
#include <memory>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "coordinator/media/orientation.h"

namespace mekong::coordinator {
namespace {

// The libraries' error handlers must not return, so they throw this.
using Damage = std::runtime_error;

const uint8_t* Bytes(std::string_view file) { return reinterpret_cast<const uint8_t*>(file.data()); }
std::string_view View(const uint8_t* bytes, size_t size) {
  return {reinterpret_cast<const char*>(bytes), size};
}

// Transparent pixels often hide black, against which dark lines and text would vanish.
Picture OnWhite(const uint8_t* rgba, Extent extent) {
  Picture picture(extent);
  for (auto to = picture.rgb.begin(); to != picture.rgb.end(); rgba += 4) {
    for (int channel = 0; channel < Picture::kChannels; ++channel) {
      *to++ = 255 - ((255 - rgba[channel]) * rgba[3] + 127) / 255;
    }
  }
  return picture;
}

class JpegFile {
 public:
  JpegFile() {
    jpeg_.err = jpeg_std_error(&errors_);
    errors_.error_exit = Fail;
    // Cameras write stray bytes, which are harmless. These warnings mean that pixels are missing.
    errors_.emit_message = [](j_common_ptr jpeg, int) {
      const int code = jpeg->err->msg_code;
      if (code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC) Fail(jpeg);
    };
    jpeg_create_decompress(&jpeg_);
    progress_.progress_monitor = [](j_common_ptr jpeg) {
      if (reinterpret_cast<j_decompress_ptr>(jpeg)->input_scan_number > kMaxScans) {
        throw Damage(absl::StrCat("it has over ", kMaxScans, " scans"));
      }
    };
    jpeg_.progress = &progress_;
  }
  ~JpegFile() { jpeg_destroy_decompress(&jpeg_); }

  Extent Open(std::string_view file) {
    jpeg_mem_src(&jpeg_, Bytes(file), file.size());
    jpeg_save_markers(&jpeg_, JPEG_APP0 + 1, UINT16_MAX);
    jpeg_read_header(&jpeg_, /*require_image=*/TRUE);
    return Extent(jpeg_.image_width, jpeg_.image_height);
  }

  Picture Decode(Extent extent) {
    const bool inks = jpeg_.out_color_space == JCS_CMYK;
    if (!inks) jpeg_.out_color_space = JCS_RGB;
    jpeg_start_decompress(&jpeg_);
    Picture picture(extent);
    std::vector<uint8_t> cmyk(inks ? 4 * extent.width : 0);
    for (int y = 0; y < extent.height; ++y) {
      uint8_t* to = picture.Row(y);
      uint8_t* row = inks ? cmyk.data() : to;
      jpeg_read_scanlines(&jpeg_, &row, 1);
      // Inks are stored inverted, as the light that each lets through.
      for (size_t x = 0; x < cmyk.size(); x += 4) {
        for (int ink = 0; ink < Picture::kChannels; ++ink) *to++ = (cmyk[x + ink] * cmyk[x + 3] + 127) / 255;
      }
    }
    return Upright(std::move(picture), Exif());
  }

 private:
  static constexpr int kMaxScans = 100;  // each may pass over every pixel

  [[noreturn]] static void Fail(j_common_ptr jpeg) {
    std::array<char, JMSG_LENGTH_MAX> message;
    jpeg->err->format_message(jpeg, message.data());
    throw Damage(message.data());
  }

  std::string_view Exif() const {
    for (const auto* marker = jpeg_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view block = View(marker->data, marker->data_length);
      if (block.starts_with(kExifPrefix)) return block;
    }
    return {};
  }

  jpeg_error_mgr errors_ = {};
  jpeg_progress_mgr progress_ = {};
  jpeg_decompress_struct jpeg_ = {};
};

class PngFile {
 public:
  ~PngFile() { png_destroy_read_struct(&png_, &info_, nullptr); }

  Extent Open(std::string_view file) {
    unread_ = file;
    png_set_read_fn(png_, &unread_, [](png_structp png, png_bytep to, size_t count) {
      auto& unread = *static_cast<std::string_view*>(png_get_io_ptr(png));
      if (count > unread.size()) throw Damage("it is cut short");
      unread.remove_prefix(unread.copy(reinterpret_cast<char*>(to), count));
    });
    // Text and colour profiles are compressed too, and are never inflated.
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_AS_DEFAULT, Bytes("eXIf"), 1);
    png_read_info(png_, info_);
    return Extent(png_get_image_width(png_, info_), png_get_image_height(png_, info_));
  }

  Picture Decode(Extent extent) {
    png_set_expand(png_);
    png_set_strip_16(png_);
    png_set_gray_to_rgb(png_);
    png_set_add_alpha(png_, 255, PNG_FILLER_AFTER);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    const auto rgba = std::make_unique_for_overwrite<uint8_t[]>(4 * extent.Area());
    for (int pass = 0; pass < passes; ++pass) {
      for (int64_t y = 0; y < extent.height; ++y) png_read_row(png_, &rgba[4 * y * extent.width], nullptr);
    }
    png_read_end(png_, info_);
    png_bytep exif = nullptr;
    png_uint_32 exif_size = 0;
    png_get_eXIf_1(png_, info_, &exif_size, &exif);
    return Upright(OnWhite(rgba.get(), extent), View(exif, exif_size));
  }

 private:
  static void Fail(png_structp /*png*/, const char* message) { throw Damage(message); }
  static void Ignore(png_structp /*png*/, const char* /*warning*/) {}

  png_structp png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, Fail, Ignore);
  png_infop info_ = png_create_info_struct(png_);
  std::string_view unread_;
};

class WebpFile {
 public:
  ~WebpFile() { WebPAnimDecoderDelete(decoder_); }

  Extent Open(std::string_view file) {
    data_ = {Bytes(file), file.size()};
    Extent extent;
    if (WebPGetInfo(data_.bytes, data_.size, &extent.width, &extent.height) == 0) throw Damage("bad header");
    return extent;
  }

  Picture Decode(Extent extent) {
    decoder_ = WebPAnimDecoderNew(&data_, nullptr);
    WebPAnimInfo info;
    uint8_t* rgba = nullptr;
    int milliseconds = 0;
    if (WebPAnimDecoderGetInfo(decoder_, &info) == 0 || info.canvas_width != extent.width ||
        info.canvas_height != extent.height || WebPAnimDecoderGetNext(decoder_, &rgba, &milliseconds) == 0) {
      throw Damage("bad or missing data");
    }
    WebPChunkIterator exif = {};
    WebPDemuxGetChunk(WebPAnimDecoderGetDemuxer(decoder_), "EXIF", 1, &exif);
    return Upright(OnWhite(rgba, extent), View(exif.chunk.bytes, exif.chunk.size));
  }

 private:
  WebPData data_ = {};
  WebPAnimDecoder* decoder_ = nullptr;
};

// Calls read(decoder) with the decoder for the file's format.
template <typename Result, typename Read>
absl::StatusOr<Result> WithDecoder(std::string_view file, const Read& read) {
  try {
    if (file.starts_with("\xff\xd8\xff")) return read(JpegFile());
    if (file.starts_with("\x89PNG")) return read(PngFile());
    if (file.starts_with("RIFF") && file.find("WEBP", 8) == 8) return read(WebpFile());
  } catch (const Damage& damage) {
    return absl::InvalidArgumentError(absl::StrCat("the image cannot be decoded: ", damage.what()));
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the server has no memory for this image");
  }
  return absl::InvalidArgumentError("the image is not a JPEG, PNG or WebP file");
}

}  // namespace

absl::StatusOr<Extent> MeasureImage(std::string_view file) {
  return WithDecoder<Extent>(file, [&](auto&& decoder) { return decoder.Open(file); });
}

absl::StatusOr<Picture> DecodeImage(std::string_view file) {
  return WithDecoder<Picture>(file, [&](auto&& decoder) { return decoder.Decode(decoder.Open(file)); });
}

}  // namespace mekong::coordinator
