#include "transforms/min_cut.h"

#include <algorithm>

namespace anf {

int MinCut::add_vertex() {
  outgoing_.emplace_back();
  return static_cast<int>(outgoing_.size()) - 1;
}

void MinCut::add_edge(int from, int to, int64_t cost) {
  outgoing_[from].push_back(static_cast<int>(edges_.size()));
  edges_.push_back({to, cost});
  outgoing_[to].push_back(static_cast<int>(edges_.size()));
  edges_.push_back({from, 0});
}

std::vector<int> MinCut::distances() const {
  std::vector<int> distance(outgoing_.size(), -1);
  std::vector<int> queue = {kSink};
  distance[kSink] = 0;
  for (size_t next = 0; next < queue.size(); ++next) {
    for (int edge : outgoing_[queue[next]]) {
      const int from = edges_[edge].to;
      if (edges_[edge ^ 1].room == 0 || distance[from] >= 0) continue;
      distance[from] = distance[queue[next]] + 1;
      queue.push_back(from);
    }
  }
  return distance;
}

// Fills every shortest path.
void MinCut::saturate(const std::vector<int>& distance) {
  std::vector<size_t> tried(outgoing_.size());
  std::vector<int> path;
  while (true) {
    const int at = path.empty() ? kSource : edges_[path.back()].to;
    if (at == kSink) {
      int64_t flow = kUncuttable;
      for (int edge : path) flow = std::min(flow, edges_[edge].room);
      for (int edge : path) {
        edges_[edge].room -= flow;
        edges_[edge ^ 1].room += flow;
      }
      path.clear();
    } else if (tried[at] < outgoing_[at].size()) {
      const int edge = outgoing_[at][tried[at]];
      if (edges_[edge].room > 0 && distance[edges_[edge].to] == distance[at] - 1) {
        path.push_back(edge);
      } else {
        ++tried[at];
      }
    } else if (path.empty()) {
      return;
    } else {
      ++tried[edges_[path.back() ^ 1].to];
      path.pop_back();
    }
  }
}

std::vector<bool> MinCut::solve() {
  std::vector<int> distance = distances();
  for (; distance[kSource] >= 0; distance = distances()) saturate(distance);
  std::vector<bool> with_sink;
  for (int steps : distance) with_sink.push_back(steps >= 0);
  return with_sink;
}

}  // namespace anf
