// A Python in which another process's addresses are good. A page is copied in when it is first
// touched, and `write_back` returns what has changed and forgets them all.

#include <Python.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>

namespace {

constexpr int kBytes = 4096, kWords = kBytes / 8, kMostPages = 1 << 18;

int host, copies;  // the other process's memory, and a file of the pages as they were
uint64_t (*originals)[kWords], *pages[kMostPages];
int count;
std::atomic_flag busy;

void on_fault(int, siginfo_t* info, void*) {
  auto* page = reinterpret_cast<uint64_t*>(uintptr_t(info->si_addr) / kBytes * kBytes);
  while (busy.test_and_set()) sched_yield();
  if (msync(page, kBytes, MS_ASYNC)) {  // or else another thread has just brought it
    if (count == kMostPages || pread(host, originals[count], kBytes, off_t(page)) != kBytes) {
      signal(SIGSEGV, SIG_DFL);  // the address is bad there too
    } else {
      // Without MAP_FIXED, qemu first maps zeros there, which another thread might read.
      mmap(page, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, copies,
           off_t(count) * kBytes);
      pages[count++] = page;
    }
  }
  busy.clear();
}

PyObject* attach(PyObject*, PyObject* descriptor) {
  constexpr off_t kSize = off_t(kMostPages) * kBytes;
  host = PyLong_AsLong(descriptor), copies = memfd_create("pages", 0);
  if (ftruncate(copies, kSize)) return PyErr_SetFromErrno(PyExc_OSError);
  originals =
      decltype(originals)(mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_SHARED, copies, 0));
  struct sigaction action{};
  action.sa_sigaction = on_fault, action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
  Py_RETURN_NONE;
}

// Only the words that changed: the rest of a page may be Python's objects, which live on.
PyObject* write_back(PyObject*, PyObject*) {
  while (count) {
    uint64_t *page = pages[--count], *original = originals[count];
    for (int from = 0, to; from < kWords; from = to + 1) {
      for (to = from; to < kWords && page[to] != original[to];) ++to;
      if (to > from && pwrite(host, page + from, 8 * (to - from), off_t(page + from)) < 0) abort();
    }
    munmap(page, kBytes);
  }
  Py_RETURN_NONE;
}

PyMethodDef functions[] = {{"attach", attach, METH_O}, {"write_back", write_back, METH_NOARGS}, {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "host_memory", nullptr, -1, functions};

}  // namespace

// In place of glibc's, which clears with DC ZVA. qemu 7 resumes wrongly after a fault in that.
extern "C" void* memset(void* to, int value, size_t bytes) {
  auto* at = static_cast<volatile uint8_t*>(to);
  const uint64_t word = uint8_t(value) * 0x0101010101010101u;
  for (; bytes >= 8; bytes -= 8, at += 8) *reinterpret_cast<volatile uint64_t*>(at) = word;
  while (bytes--) *at++ = value;
  return to;
}

int main(int argc, char** argv) {
  PyImport_AppendInittab("host_memory", [] { return PyModule_Create(&module); });
  return Py_BytesMain(argc, argv);
}
