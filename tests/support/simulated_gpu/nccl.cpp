// NCCL between processes of one machine, through files.
#define __CUDA_FP16_H__  // These need headers that the wheels lack, and nccl.h needs nothing of
                         // them.
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "launches.h"
#include "machine.h"

using namespace simulated;

struct ncclComm {
  std::string name;
  int ranks, rank;
  std::map<int, int> sent = {}, received = {};  // How many messages, by peer.
};

namespace {

using Bytes = std::vector<char>;

std::atomic<bool> are_peers_lost{false};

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

// The next message of each of these ranks, one after another. False while one has not come.
bool fetch(ncclComm& group, const std::vector<int>& ranks, size_t size, Bytes& all) {
  for (const int from : ranks) {
    if (!std::filesystem::exists(file_of(group, from, group.rank, group.received[from])))
      return false;
  }
  for (const int from : ranks) {
    const std::string file = file_of(group, from, group.rank, group.received[from]++);
    all.resize(all.size() + size);
    std::ifstream(file).read(all.data() + all.size() - size, size);
    std::filesystem::remove(file);
  }
  return true;
}

std::vector<int> all_ranks(const ncclComm& group) {
  std::vector<int> ranks(group.ranks);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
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

// It sends `in` to some ranks, and makes `out` from what some have sent.
struct Exchange {
  const char* name;
  ncclComm* group;
  cudaStream_t stream;
  const void* in;
  void* out;
  size_t sent_size, out_size;
  std::function<void(Bytes received, void* out)> finish;
  std::vector<int> to = all_ranks(*group), from = all_ranks(*group);
};

// The exchanges of one group are one kernel, in which no send waits for a receive.
Job job_of(const std::vector<Exchange>& exchanges) {
  if (!computes()) return {};
  const auto finished = std::make_shared<int>(-1);  // Until all is sent.
  Job job{[=] {
    for (const Exchange& one : exchanges) {
      if ((one.in && !reach(one.in, one.sent_size)) || (one.out && !reach(one.out, one.out_size)))
        return kIllegalAddress;
      if (*finished >= 0) continue;
      for (const int to : one.to) post(*one.group, to, host_address(one.in), one.sent_size);
    }
    for (*finished = std::max(*finished, 0); *finished < std::ssize(exchanges); ++*finished) {
      const Exchange& one = exchanges[*finished];
      Bytes received;
      if (!fetch(*one.group, one.from, one.sent_size, received)) return kNotYet;
      if (one.out) one.finish(std::move(received), host_address(one.out));
    }
    return *finished = -1, 0;  // A graph runs it again.
  }};
  for (const Exchange& one : exchanges) {
    if (one.in) job.touches.push_back({one.in, one.sent_size, false});
    if (one.out) job.touches.push_back({one.out, one.out_size, true});
  }
  return job;
}

thread_local int open_groups = 0;
thread_local std::map<cudaStream_t, std::vector<Exchange>> grouped;

ncclResult_t add(Exchange exchange) {
  ncclGroupStart();
  grouped[exchange.stream].push_back(std::move(exchange));
  return ncclGroupEnd();
}

// Takes `size` of the received bytes, from `offset` on.
auto taking(size_t offset, size_t size) {
  return
      [=](const Bytes& received, void* out) { std::memcpy(out, received.data() + offset, size); };
}

}  // namespace

extern "C" {

void simulated_gpu_lose_peers() {
  are_peers_lost = true;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static int made = 0;
  *id = {};
  std::snprintf(id->internal, sizeof(id->internal), "simulated-nccl-%d-%d", getpid(), made++);
  return ncclSuccess;
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* group, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  if (make_handle()) return ncclUnhandledCudaError;
  return *group = new ncclComm{id.internal, ranks, rank}, ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  return *error = are_peers_lost ? ncclRemoteError : ncclSuccess, ncclSuccess;
}
ncclResult_t ncclCommCount(const ncclComm_t group, int* ranks) {
  return *ranks = group->ranks, ncclSuccess;
}
ncclResult_t ncclCommUserRank(const ncclComm_t group, int* rank) {
  return *rank = group->rank, ncclSuccess;
}
ncclResult_t ncclCommFinalize(ncclComm_t) {
  return count(kWaits), run_until(end_of_all()), ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t group) {
  return ncclCommFinalize(group);
}
ncclResult_t ncclCommAbort(ncclComm_t) {
  return ncclSuccess;
}
ncclResult_t ncclGroupStart() {
  return ++open_groups, ncclSuccess;
}
// Nothing is queued before the outermost group ends.
ncclResult_t ncclGroupEnd() {
  if (--open_groups > 0) return ncclSuccess;
  for (const auto& [stream, exchanges] : std::exchange(grouped, {})) {
    count(kCollectives, exchanges.size());
    if (launch(stream, kernel_named(exchanges[0].name), job_of(exchanges)))
      return ncclUnhandledCudaError;
  }
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t group, cudaStream_t stream) {
  const size_t size = count * size_of(type), whole = size * group->ranks;
  return add({__func__, group, stream, in, out, size, whole, taking(0, whole)});
}
ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t group, cudaStream_t stream) {
  const size_t size = count * size_of(type);
  return add({__func__, group, stream, in, out, size, size, taking(root * size, size)});
}
ncclResult_t ncclBcast(void* bytes, size_t count, ncclDataType_t type, int root, ncclComm_t group,
                       cudaStream_t stream) {
  return ncclBroadcast(bytes, bytes, count, type, root, group, stream);
}
ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t group, cudaStream_t stream) {
  const size_t size = count * size_of(type);
  return add({__func__, group, stream, in, out, size, size, [=](Bytes received, void* to) {
                taking(0, size)(reduced(std::move(received), group->ranks, type, op), to);
              }});
}
ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t group, cudaStream_t stream) {
  const size_t size = count * size_of(type), whole = size * group->ranks;
  return add({__func__, group, stream, in, out, whole, size, [=](Bytes received, void* to) {
                const Bytes total = reduced(std::move(received), group->ranks, type, op);
                taking(group->rank * size, size)(total, to);
              }});
}
ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t group,
                      cudaStream_t stream) {
  return add({__func__, group, stream, in, nullptr, count * size_of(type), 0, {}, {peer}, {}});
}
ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t group,
                      cudaStream_t stream) {
  const size_t size = count * size_of(type);
  return add({__func__, group, stream, nullptr, out, size, size, taking(0, size), {}, {peer}});
}

}  // extern "C"
