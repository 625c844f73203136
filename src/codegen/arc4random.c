// LLVM's static libraries call this, which the GNU C library has only from version 2.36 on. With a
// definition of its own, a wheel runs on 2.34.

#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

uint32_t arc4random(void) {
  uint32_t bits = 0;
  if (getentropy(&bits, sizeof bits) != 0) abort();
  return bits;
}
