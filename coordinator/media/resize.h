#pragma once

#include "coordinator/media/picture.h"

namespace mekong::coordinator {

// Antialiased bicubic interpolation, rounded as transformers' processors round it.
Picture Resize(Picture picture, Extent extent);

}  // namespace mekong::coordinator
