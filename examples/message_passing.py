"""Runs one layer of a graph network with `group_reduce`.

Each edge carries a message from its source node to its target node, and each node takes the mean of the
messages that it receives. No atomic additions are used, so every run gives the same bits.
"""

import torch

import torch_reduce_ops as redux

device = "cuda" if torch.cuda.is_available() else "cpu"
nodes, edges = 1000, 20_000
features, weight = torch.randn(nodes, 32, device=device), torch.randn(32, 32, device=device)
source, target = torch.randint(nodes, (2, edges), device=device)

messages = redux.linear(features, weight)[source]
updated = redux.group_reduce("mean", messages, target, nodes)
assert torch.equal(updated[7], redux.mean(messages[target == 7], 0))
print(f"node 7 has the bits of the mean of its {int((target == 7).sum())} messages")
