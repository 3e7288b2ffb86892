// The cheapest set of edges that separates a source from a sink, by Dinic's algorithm.
#pragma once

#include <cstdint>
#include <vector>

namespace anf {

class MinCut {
 public:
  static constexpr int kSource = 0;
  static constexpr int kSink = 1;
  static constexpr int64_t kUncuttable = int64_t{1} << 60;

  int add_vertex();
  void add_edge(int from, int to, int64_t cost);

  // Whether each vertex is on the sink's side. Of equal cuts, it takes the one nearest the sink.
  std::vector<bool> solve();

 private:
  struct Edge {
    int to;
    int64_t room;  // Edge i ^ 1 is its reverse.
  };

  // Steps to the sink along edges with room, or -1.
  std::vector<int> distances() const;
  void saturate(const std::vector<int>& distance);

  std::vector<Edge> edges_;
  std::vector<std::vector<int>> outgoing_{2};
};

}  // namespace anf
