// A sink is one more score in each of a head's softmaxes, whose value is zero.
#pragma once

struct Sinks {
  // [heads]. It is null if there are no sinks.
  const float* scores;
  // [batch][heads][queries]: forward writes the sink's share of each softmax here.
  float* shares;
};
