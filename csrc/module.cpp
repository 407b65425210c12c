// The extension module. setup.py builds it once for each instruction set.
#include "blocks/bindings.h"
#include "costs/bindings.h"
#include "evidence/bindings.h"
#include "features/bindings.h"
#include "front/bindings.h"

PYBIND11_MODULE(STEGFAST_MODULE, m) {
  stegfast::bind_core(m);
  stegfast::bind_front(m);
  stegfast::bind_blocks(m);
  stegfast::bind_costs(m);
  stegfast::bind_features(m);
  stegfast::bind_evidence(m);
}
