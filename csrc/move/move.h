// Tensor.to: decides between a retag and a copy.
#pragma once

namespace unimem {

void register_moves();

}  // namespace unimem
