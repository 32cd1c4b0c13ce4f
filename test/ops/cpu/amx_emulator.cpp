// Runs AMX instructions on a processor that lacks them: each one traps, and is done here as Intel's
// manual describes it. What the real unit would refuse, such as shapes that don't match, aborts.

#include <signal.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

struct Shapes {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

union Register {
  int8_t signed_bytes[16][64];
  uint8_t bytes[16][64];
  uint16_t halves[16][32];
  int32_t ints[16][16];
  float floats[16][16];
};

thread_local Shapes shapes;
thread_local Register tiles[8];
long byte_products;

void require(bool met, const char* what) {
  if (!met) std::fprintf(stderr, "AMX would fault: %s\n", what), std::abort();
}

Register& configured(int t) {
  require(shapes.palette == 1 && t < 8 && shapes.rows[t], "a register has no shape");
  require(shapes.row_bytes[t] % 4 == 0, "a row is not whole words");
  return tiles[t];
}

void configure(const void* from) {
  std::memcpy(&shapes, from, sizeof shapes), std::memset(tiles, 0, sizeof tiles);
  require(shapes.palette == 1 && !shapes.start_row, "the palette");
  for (int t = 0; t < 16; ++t) {
    require(shapes.rows[t] <= (t < 8 ? 16 : 0) && shapes.row_bytes[t] <= 64,
            "a shape is too large");
    require(!shapes.rows[t] == !shapes.row_bytes[t], "a shape is half empty");
  }
}

float widen(uint16_t half) {
  const uint32_t bits = half & 0x7f80 ? half << 16 : 0;  // subnormals count as zero
  float value;
  return std::memcpy(&value, &bits, 4), value;
}

void multiply(bool of_bytes, int to, int left, int right) {
  Register &c = configured(to), &a = configured(left), &b = configured(right);
  require(to != left && to != right && left != right, "a register is used twice");
  require(shapes.rows[to] == shapes.rows[left] && shapes.row_bytes[to] == shapes.row_bytes[right] &&
              shapes.row_bytes[left] == 4 * shapes.rows[right],
          "the shapes don't match");
  byte_products += of_bytes;
  for (int m = 0; m < shapes.rows[to]; ++m) {
    float sums[32] = {};  // even and odd inputs are added apart
    for (int k = 0; k < shapes.rows[right]; ++k) {
      if (of_bytes) {
        for (int i = 0; i < 64; ++i)
          c.ints[m][i / 4] += a.signed_bytes[m][4 * k + i % 4] * b.bytes[k][i];
      } else {
        const float pair[] = {widen(a.halves[m][2 * k]), widen(a.halves[m][2 * k + 1])};
        for (int i = 0; i < 32; ++i)
          sums[i] = std::fma(pair[i % 2], widen(b.halves[k][i]), sums[i]);
      }
    }
    for (int n = 0; n < 16 && !of_bytes; ++n) c.floats[m][n] += sums[2 * n] + sums[2 * n + 1];
  }
}

void emulate(int, siginfo_t*, void* context) {
  constexpr int kNames[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                            REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  greg_t* const registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const uint8_t *const code = reinterpret_cast<uint8_t*>(registers[REG_RIP]), *next = code + 5;
  require(code[0] == 0xc4 && (code[1] & 31) == 2, "an instruction is not one of AMX's");
  const int prefix = code[2] & 3, third = ~code[2] >> 3 & 15;  // none, 66, F3 or F2
  const int mod = code[4] >> 6, first = code[4] >> 3 & 7, second = code[4] & 7;

  int64_t base = 0, index = 0;  // a register's rows lie `index` apart
  if (mod != 3) {
    const int sib = second == 4 ? *next++ : 4 << 3 | second;
    const int scaled = (sib >> 3 & 7) | (second == 4 ? ~code[1] >> 3 & 8 : 0);
    if (scaled != 4) index = registers[kNames[scaled]] << (sib >> 6);
    const bool has_base = mod || (sib & 7) != 5;
    if (has_base) base = registers[kNames[(sib & 7) | (~code[1] >> 2 & 8)]];
    int32_t offset = mod == 1 ? int8_t(*next++) : 0;
    if (mod == 2 || !has_base) std::memcpy(&offset, next, 4), next += 4;
    base += offset + (has_base || second == 4 ? 0 : int64_t(next));
  }
  char* const memory = reinterpret_cast<char*>(base);

  switch (code[3] << 4 | prefix) {
    case 0x490:
      configure(memory + index);
      break;
    case 0x491:
      std::memcpy(memory + index, &shapes, sizeof shapes);
      break;
    case 0x493:
      configured(first) = {};
      break;
    case 0x4b1:
    case 0x4b3:
      configured(first) = {};
      for (int r = 0; r < shapes.rows[first]; ++r) {
        std::memcpy(tiles[first].bytes[r], memory + r * index, shapes.row_bytes[first]);
      }
      break;
    case 0x4b2:
      for (int r = 0; r < shapes.rows[first]; ++r) {
        std::memcpy(memory + r * index, configured(first).bytes[r], shapes.row_bytes[first]);
      }
      break;
    case 0x5c2:
      multiply(false, first, second, third);
      break;
    case 0x5e2:
      multiply(true, first, second, third);
      break;
    default:
      require(false, "an instruction is not emulated");
  }
  registers[REG_RIP] = greg_t(next);
}

}  // namespace

extern "C" long count_byte_products() { return byte_products; }

extern "C" void install() {
  struct sigaction action = {};
  action.sa_sigaction = emulate, action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}
