// NCCL between processes of one machine, through files. On another stream than the default one, a
// collective is as late as it may be: it runs only when the default stream waits for that stream.
#define __CUDA_FP16_H__  // These need headers that the wheels lack, and nccl.h needs nothing of
                         // them.
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "machine.h"

using namespace simulated;

struct ncclComm {
  std::string name;
  int ranks, rank;
  std::map<int, int> sent = {}, received = {};  // How many messages, by peer.
};

namespace {

using Bytes = std::vector<char>;

std::string file_of(const ncclComm& group, int from, int to, int number) {
  return std::filesystem::temp_directory_path() /
         (group.name + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" +
          std::to_string(number));
}

void post(ncclComm& group, int to, const void* bytes, size_t size) {
  const std::string file = file_of(group, group.rank, to, group.sent[to]++);
  std::ofstream(file + ".draft").write(static_cast<const char*>(bytes), size);
  std::filesystem::rename(file + ".draft", file);
}

void fetch(ncclComm& group, int from, void* bytes, size_t size) {
  const std::string file = file_of(group, from, group.rank, group.received[from]++);
  for (int tries = 0; !std::filesystem::exists(file); ++tries)
    tries < 120'000 ? usleep(500) : (abort(), 0);
  std::ifstream(file).read(static_cast<char*>(bytes), size);
  std::filesystem::remove(file);
}

// What each rank has, one after another.
Bytes gathered(ncclComm& group, const void* own, size_t size) {
  Bytes all(size * group.ranks);
  for (int to = 0; to < group.ranks; ++to) post(group, to, own, size);
  for (int from = 0; from < group.ranks; ++from) fetch(group, from, all.data() + from * size, size);
  return all;
}

size_t size_of(ncclDataType_t type) {
  if (type == ncclInt64 || type == ncclUint64 || type == ncclFloat64) return 8;
  if (type == ncclInt32 || type == ncclUint32 || type == ncclFloat32) return 4;
  return type == ncclFloat16 || type == ncclBfloat16 ? 2 : 1;
}

template <typename Number>
void reduce_as(Bytes& all, int ranks, ncclRedOp_t op) {
  auto* values = reinterpret_cast<Number*>(all.data());
  const size_t count = all.size() / ranks / sizeof(Number);
  for (size_t i = 0; i < count; ++i) {
    for (int rank = 1; rank < ranks; ++rank) {
      const Number a = values[i], b = values[rank * count + i];
      values[i] = op == ncclMax    ? std::max(a, b)
                  : op == ncclMin  ? std::min(a, b)
                  : op == ncclProd ? a * b
                                   : a + b;
    }
    if (op == ncclAvg) values[i] /= ranks;
  }
}

// The result takes the place of the first rank's part.
Bytes reduced(Bytes all, int ranks, ncclDataType_t type, ncclRedOp_t op) {
  const std::map<ncclDataType_t, decltype(&reduce_as<float>)> known = {
      {ncclFloat32, &reduce_as<float>},
      {ncclFloat64, &reduce_as<double>},
      {ncclInt32, &reduce_as<int32_t>},
      {ncclInt64, &reduce_as<int64_t>},
      {ncclUint8, &reduce_as<uint8_t>}};
  known.at(type)(all, ranks, op);
  return all;
}

// `work` gets the places of the bytes that are read and written.
ncclResult_t launch(cudaStream_t stream, const void* in, size_t in_size, void* out, size_t out_size,
                    std::function<void(const void*, void*)> work) {
  count(kKernels), count(kCollectives);
  std::function<int()> job = [=] {
    const void* from = reach(in, in_size);
    void* to = reach(out, out_size);
    if ((in_size && !from) || (out_size && !to)) return kIllegalAddress;
    if (computes()) work(from, to);
    return 0;
  };
  // All of a group's collectives keep their order.
  stream ? submit_beside(std::move(job)) : (wait_for_other_streams(), submit(std::move(job)));
  return ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static int made = 0;
  *id = {};
  std::snprintf(id->internal, sizeof(id->internal), "simulated-nccl-%d-%d", getpid(), made++);
  return ncclSuccess;
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* group, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return *group = new ncclComm{id.internal, ranks, rank}, ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  return *error = ncclSuccess;
}
ncclResult_t ncclCommCount(const ncclComm_t group, int* ranks) {
  return *ranks = group->ranks, ncclSuccess;
}
ncclResult_t ncclCommUserRank(const ncclComm_t group, int* rank) {
  return *rank = group->rank, ncclSuccess;
}
ncclResult_t ncclCommFinalize(ncclComm_t) {
  return wait_for_other_streams(), wait_until(submitted()), ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t group) {
  return ncclCommFinalize(group);
}
ncclResult_t ncclCommAbort(ncclComm_t) {
  return ncclSuccess;
}
ncclResult_t ncclGroupStart() {
  return ncclSuccess;
}
ncclResult_t ncclGroupEnd() {
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t group, cudaStream_t stream) {
  const size_t size = count * size_of(type), whole = size * group->ranks;
  return launch(stream, in, size, out, whole, [=](const void* from, void* to) {
    std::memcpy(to, gathered(*group, from, size).data(), whole);
  });
}
ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t group, cudaStream_t stream) {
  const size_t size = count * size_of(type);
  return launch(stream, in, size, out, size, [=](const void* from, void* to) {
    std::memcpy(to, gathered(*group, from, size).data() + root * size, size);
  });
}
ncclResult_t ncclBcast(void* bytes, size_t count, ncclDataType_t type, int root, ncclComm_t group,
                       cudaStream_t stream) {
  return ncclBroadcast(bytes, bytes, count, type, root, group, stream);
}
ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t group, cudaStream_t stream) {
  const size_t size = count * size_of(type);
  return launch(stream, in, size, out, size, [=](const void* from, void* to) {
    std::memcpy(to, reduced(gathered(*group, from, size), group->ranks, type, op).data(), size);
  });
}
ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t group, cudaStream_t stream) {
  const size_t size = count * size_of(type), whole = size * group->ranks;
  return launch(stream, in, whole, out, size, [=](const void* from, void* to) {
    const Bytes total = reduced(gathered(*group, from, whole), group->ranks, type, op);
    std::memcpy(to, total.data() + group->rank * size, size);
  });
}
ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t group,
                      cudaStream_t stream) {
  const size_t size = count * size_of(type);
  return launch(stream, in, size, nullptr, 0,
                [=](const void* from, void*) { post(*group, peer, from, size); });
}
ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t group,
                      cudaStream_t stream) {
  const size_t size = count * size_of(type);
  return launch(stream, nullptr, 0, out, size,
                [=](const void*, void* to) { fetch(*group, peer, to, size); });
}

}  // extern "C"
