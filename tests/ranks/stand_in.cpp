// A stand-in for NCCL that passes messages through files, so that several processes can be tested on one card or on a
// simulator. Like NCCL within a machine, it waits for a dead rank for ever.
//
// Loaded as libcuda.so too, it shows the driver's first card as four.
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <set>
#include <string>
#include <vector>

extern "C" int cuMemcpyDtoH_v2(void* to, const void* from, size_t bytes);
extern "C" int cuMemcpyHtoD_v2(void* to, const void* from, size_t bytes);

enum Status { SUCCESS = 0, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6 };

struct Id {
  char folder[128];
};

struct Communicator {
  std::string folder;
  int size, rank, messages;

  // Each rank's values in turn. A message's name has its length, so ranks that are out of step never meet.
  template <class T>
  std::vector<T> gather(const std::vector<T>& own) {
    const size_t bytes = own.size() * sizeof(T);
    const std::string name = folder + "/" + std::to_string(messages++) + "-" + std::to_string(bytes) + "-";
    std::ofstream(name + "draft" + std::to_string(rank)).write(reinterpret_cast<const char*>(own.data()), bytes);
    std::filesystem::rename(name + "draft" + std::to_string(rank), name + std::to_string(rank));
    std::vector<T> all(size * own.size());
    for (int other = 0; other < size; ++other) {
      char* place = reinterpret_cast<char*>(all.data()) + other * bytes;
      while (!std::ifstream(name + std::to_string(other)).read(place, bytes)) usleep(2000);
    }
    return all;
  }
};

template <class T>
std::vector<T> download(const void* from, size_t count) {
  std::vector<T> values(count);
  if (cuMemcpyDtoH_v2(values.data(), from, count * sizeof(T))) abort();
  return values;
}

static int card;

extern "C" {

int cuDeviceGetCount(int* count) { return *count = 4, SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { return card = ordinal, *device = 0, SUCCESS; }

int ncclGetVersion(int* code) { return *code = 22809, SUCCESS; }
const char* ncclGetErrorString(int status) { return status == INVALID_USAGE ? "invalid usage" : "remote error"; }
const char* ncclGetLastError(Communicator*) { return ""; }
int ncclGetUniqueId(Id* id) { return mkdtemp(strcpy(id->folder, "nccl/XXXXXX")) ? SUCCESS : INVALID_USAGE; }
int ncclCommDestroy(Communicator* on) { return delete on, SUCCESS; }

// A test breaks the network by making this file.
int ncclCommGetAsyncError(Communicator*, int* status) {
  return *status = std::filesystem::exists("nccl/broken") ? REMOTE_ERROR : SUCCESS, SUCCESS;
}

// Two ranks may not have the same card.
int ncclCommInitRank(Communicator** on, int size, Id id, int rank) {
  *on = new Communicator{id.folder, size, rank, 0};
  const std::vector<int> cards = (*on)->gather(std::vector{card});
  return std::set(cards.begin(), cards.end()).size() == cards.size() ? SUCCESS : INVALID_USAGE;
}

int ncclAllGather(const void* from, void* to, size_t count, int type, Communicator* on, void*) {
  if (type != 1) return INVALID_ARGUMENT;
  const std::vector<char> all = on->gather(download<char>(from, count));
  return cuMemcpyHtoD_v2(to, all.data(), all.size());
}

int ncclAllReduce(const void* from, void* to, size_t count, int type, int operation, Communicator* on, void*) {
  if (type != 7 || operation != 0) return INVALID_ARGUMENT;
  std::vector<float> all = on->gather(download<float>(from, count));
  for (size_t i = count; i < all.size(); ++i) all[i % count] += all[i];
  return cuMemcpyHtoD_v2(to, all.data(), count * sizeof(float));
}
}
